//! What OpenAI's completions and chat completions ask for.

use std::collections::BTreeMap;

use axum::response::Response;
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::call::{Delivery, answer};
use super::choices::{Choices, ToolCalls};
use super::prompts::Prompts;
use super::structured::{ResponseFormat, ToolChoice, has_reasoning_parser, show_tools, tool_use};
use super::{Each, Seed, adapters, messages, sampling_body, set_switch, with_prompt};
use crate::memory::JsonSize;
use crate::pipelines::DefaultLength;
use crate::request::{LogprobParams, RawRequest, RequestFields, TextBytes};
use crate::server::body::{JsonBody, Reply};
use crate::server::routes::compat::{now, unguessable_id};
use crate::server::routes::models::named_adapters;
use crate::server::{App, Failure, Scope, check_field};
use crate::structured_output::ChatMarkup;

/// OpenAI's own default for completions. A chat may fill the context.
const COMPLETION_LENGTH: DefaultLength = DefaultLength::new_tokens(16);
const CHAT_LENGTH: DefaultLength = DefaultLength::new_tokens(usize::MAX);

#[derive(Clone, Deserialize, ToSchema)]
pub struct StreamOptions {
    include_usage: Option<bool>,
}

macro_rules! openai_body {
    ($name:ident { $($fields:tt)* }) => {
        sampling_body!($name {
            $($fields)*
            /// The served model's name, if anything, and after a colon a loaded adapter's.
            model: Option<String>,
            lora_path: Option<String>,
            rid: Option<String>,
            /// In place of an adapter's name, a rollout's list of them.
            #[schema(value_type = Option<Vec<crate::request::Lora>>)]
            lora: Option<Value>,
            seed: Option<Seed>,
            max_tokens: Option<usize>,
            min_tokens: Option<usize>,
            stream: Option<bool>,
            stream_options: Option<StreamOptions>,
            return_token_ids: Option<bool>,
            response_format: Option<ResponseFormat>,
        });

        impl $name {
            fn common(&self, app: &App, is_chat: bool) -> Result<(RequestFields, Delivery<Choices>), Failure> {
                app.language()?;
                let named = named_adapters(app, self.model.as_deref())?;
                let named = named.as_ref().map(|adapters| adapters.first().map_or("", |adapter| &adapter.name));
                let id = format!("{}-{}", if is_chat { "chatcmpl" } else { "cmpl" }, unguessable_id()?);
                let mut fields = RequestFields {
                    id: Some(self.rid.clone().unwrap_or(id)),
                    lora: adapters(named.or(self.lora_path.as_deref()), self.lora.as_ref())?,
                    seed: self.seed.and_then(Seed::given),
                    // vLLM's clients send 0 for all tokens.
                    top_k: self.top_k.filter(|&count| count != 0).or(self.top_k.map(|_| -1)),
                    max_new_tokens: self.max_tokens,
                    min_new_tokens: self.min_tokens,
                    ..self.sampling()?
                };
                let choices = Choices {
                    is_chat,
                    model: self.model.as_deref().unwrap_or(app.served_name()).to_owned(),
                    created: now(),
                    has_ids: self.return_token_ids == Some(true),
                    streams_usage: self.stream_options.as_ref().is_some_and(|options| options.include_usage == Some(true)),
                    has_log_probs: false,
                    echoes: false,
                    tool_calls: None,
                };
                let mut delivery = delivery(choices, self.stream);
                if let Some(format) = &self.response_format && format.apply(&mut fields)? {
                    delivery.names.push(("json_schema", "response_format"));
                }
                Ok((fields, delivery))
            }
        }
    };
}

openai_body!(CompletionRequest {
    prompt: Option<Prompts>,
    /// How many of the likeliest tokens to list beside each chosen one.
    logprobs: Option<usize>,
    echo: Option<bool>,
});

openai_body!(ChatRequest {
    #[schema(value_type = Option<Vec<Object>>)]
    messages: Option<Vec<Value>>,
    /// In place of the rendered messages.
    input_ids: Option<Vec<u32>>,
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<BTreeMap<String, Value>>,
    continue_final_message: Option<bool>,
    add_generation_prompt: Option<bool>,
    max_completion_tokens: Option<usize>,
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<Value>>,
    tool_choice: Option<ToolChoice>,
    parallel_tool_calls: Option<bool>,
    /// False leaves a `<think>` block in the content.
    separate_reasoning: Option<bool>,
    /// The template's variable, as Qwen's own API takes it.
    enable_thinking: Option<bool>,
});

fn delivery(format: Choices, stream: Option<bool>) -> Delivery<Choices> {
    let (prompt, top) =
        if format.is_chat { ("messages", "top_logprobs") } else { ("prompt", "logprobs") };
    let names = vec![
        ("input_ids", prompt),
        ("top_logprobs_num", top),
        ("max_new_tokens", "max_tokens"),
        ("min_new_tokens", "min_tokens"),
    ];
    Delivery { format, streams: stream == Some(true), names }
}

/// Continues each prompt.
#[utoipa::path(
    post, path = "/v1/completions", request_body = CompletionRequest,
    responses((status = 200, description = "A completion, or a stream of events"), (status = "default", body = Failure)),
)]
pub async fn completions(
    scope: Scope,
    JsonBody(body): JsonBody<CompletionRequest>,
) -> Reply<Response> {
    let read = move |scope: &Scope| body.common(&scope.app, false).map(|common| (common, body));
    let ((fields, mut delivery), body) = scope.compute(0.0, read).await?;
    let format = &mut delivery.format;
    format.has_log_probs = body.logprobs.is_some();
    format.echoes = body.echo == Some(true);
    let mut shared = RawRequest::from(fields);
    shared.options.default_length = Some(COMPLETION_LENGTH);
    shared.options.logprobs = LogprobParams {
        returns_logprobs: format.has_log_probs,
        returns_prompt: format.has_ids || format.echoes,
        prompt_start: (format.has_log_probs && format.echoes).then_some(0),
        top_count: body.logprobs.unwrap_or(0),
        ..LogprobParams::default()
    };
    let max_prompts = scope.app.options.max_queued_requests;
    let prompts = body.prompt.unwrap_or(Prompts::Batch(Vec::new()));
    let why = format!("must have from 1 to {max_prompts} prompts");
    check_field("prompt", (1..=max_prompts).contains(&prompts.as_slice().len()), why)?;
    let text_bytes = prompts.text_bytes();
    let requests =
        prompts.into_vec().into_iter().map(move |prompt| Ok(with_prompt(shared.clone(), prompt)));
    answer(scope, requests, text_bytes, delivery).await
}

/// Writes the assistant's next turn.
#[utoipa::path(
    post, path = "/v1/chat/completions", request_body = ChatRequest,
    responses((status = 200, description = "A chat completion, or a stream of events"), (status = "default", body = Failure)),
)]
pub async fn chat(scope: Scope, JsonBody(body): JsonBody<ChatRequest>) -> Reply<Response> {
    let (request, text_bytes, delivery) = scope.compute(0.0, move |scope| body.read(scope)).await?;
    answer(scope, std::iter::once(Ok(request)), text_bytes, delivery).await
}

impl ChatRequest {
    /// Also returns about how long its text will be.
    fn read(
        mut self,
        scope: &Scope,
    ) -> Result<(RawRequest, TextBytes, Delivery<Choices>), Failure> {
        let app = &scope.app;
        let (mut fields, mut delivery) = self.common(app, true)?;
        let chat_markup = self.markup(app)?;
        let format = &mut delivery.format;
        format.has_log_probs = self.logprobs == Some(true);
        format.tool_calls = chat_markup.tool_use.as_ref().map(ToolCalls::new).transpose()?;
        if chat_markup.has_special_tags(&app.language()?.tokenizer) {
            fields.skip_special_tokens = Some(false);
        }
        let is_consistent = format.has_log_probs || self.top_logprobs <= Some(0);
        check_field("top_logprobs", is_consistent, "needs logprobs to be true")?;
        set_switch(
            &mut self.chat_template_kwargs,
            "add_generation_prompt",
            self.add_generation_prompt,
        );
        set_switch(&mut self.chat_template_kwargs, "enable_thinking", self.enable_thinking);
        let conversation = JsonSize::of_value(&(&self.messages, &self.chat_template_kwargs));
        let fields = RequestFields {
            messages: Some(vec![messages::for_template(scope, self.messages.unwrap_or_default())?]),
            input_ids: self.input_ids.map(|ids| vec![ids]),
            chat_template_kwargs: self.chat_template_kwargs,
            continue_final_message: self.continue_final_message,
            max_new_tokens: self.max_completion_tokens.or(fields.max_new_tokens),
            ..fields
        };
        let mut request = RawRequest::from(fields);
        request.use_generation_config(&app.language()?.generation_config, CHAT_LENGTH)?;
        request.fields.penalize_prompt = self.penalize_prompt.or(request.fields.penalize_prompt);
        request.options.chat_markup = chat_markup;
        request.options.logprobs = LogprobParams {
            returns_logprobs: format.has_log_probs,
            returns_prompt: format.has_ids,
            top_count: self.top_logprobs.unwrap_or(0),
            ..LogprobParams::default()
        };
        Ok((request, TextBytes::of([conversation.bytes]), delivery))
    }

    /// Also hands the tools to the template. As in SGLang, it gets none if none may be called.
    fn markup(&mut self, app: &App) -> Result<ChatMarkup, Failure> {
        let definitions = self.tools.take().unwrap_or_default();
        let allows_parallel_calls = self.parallel_tool_calls != Some(false);
        let tool_use =
            tool_use(app, &definitions, self.tool_choice.as_ref(), allows_parallel_calls)?;
        if tool_use.is_some() {
            show_tools(&mut self.chat_template_kwargs, definitions)?;
        }
        let separates_reasoning =
            self.separate_reasoning != Some(false) && has_reasoning_parser(app)?;
        Ok(ChatMarkup { separates_reasoning, tool_use })
    }
}
