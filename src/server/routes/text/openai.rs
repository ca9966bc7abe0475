//! What OpenAI's completions and chat completions ask for.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::choices::Choices;
use super::{Asked, Each, adapter, answer, sampling_body};
use crate::engine::ar::Reports;
use crate::rollout::request::Fields;
use crate::server::routes::borrowed::{check_model, now, unguessable_id};
use crate::server::{App, Failure, Shared, body};

/// OpenAI's own default for completions. A chat may fill the context.
const USUAL_COMPLETION_TOKENS: usize = 16;

#[derive(Clone, Deserialize, ToSchema)]
pub struct StreamOptions {
    include_usage: Option<bool>,
}

macro_rules! openai_body {
    ($name:ident { $($own:tt)* }) => {
        sampling_body!($name {
            $($own)*
            /// The served model's name, if anything, and after a colon a loaded adapter's.
            model: Option<String>,
            lora_path: Option<String>,
            rid: Option<String>,
            seed: Option<u64>,
            max_tokens: Option<usize>,
            min_tokens: Option<usize>,
            stream: Option<bool>,
            stream_options: Option<StreamOptions>,
            return_token_ids: Option<bool>,
        });

        impl $name {
            fn common(&self, app: &App, is_chat: bool) -> Result<(Fields, Choices), Failure> {
                app.language()?;
                let named = self.model.as_deref().and_then(|own| own.strip_prefix(app.served_name())?.strip_prefix(':'));
                check_model(app, self.model.as_deref().filter(|_| named.is_none()))?;
                let id = format!("{}-{}", if is_chat { "chatcmpl" } else { "cmpl" }, unguessable_id()?);
                let fields = Fields {
                    id: Some(self.rid.clone().unwrap_or(id)),
                    lora: adapter(named.or(self.lora_path.as_deref())),
                    seed: self.seed,
                    max_new_tokens: self.max_tokens,
                    min_new_tokens: self.min_tokens,
                    ..self.sampling()?
                };
                let choices = Choices {
                    is_chat,
                    model: self.model.as_deref().unwrap_or(app.served_name()).to_owned(),
                    created: now(),
                    has_ids: self.return_token_ids == Some(true),
                    streams_usage: self.stream_options.as_ref().is_some_and(|own| own.include_usage == Some(true)),
                    has_log_probs: false,
                    echoes: false,
                };
                Ok((fields, choices))
            }
        }
    };
}

#[derive(Clone, Deserialize, ToSchema)]
#[serde(untagged, expecting = "text or a list of token ids")]
pub enum Prompt {
    Text(String),
    Ids(Vec<u32>),
}

openai_body!(CompletionRequest {
    prompt: Option<Each<Prompt>>,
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
    max_completion_tokens: Option<usize>,
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
});

async fn reply(
    app: Arc<App>,
    prompts: Vec<(Fields, Reports)>,
    form: Choices,
    stream: Option<bool>,
) -> Result<Response, Failure> {
    let (prompt, top, usual_new_tokens) = match form.is_chat {
        true => ("messages", "top_logprobs", usize::MAX),
        false => ("prompt", "logprobs", USUAL_COMPLETION_TOKENS),
    };
    let names = vec![
        ("input_ids", prompt),
        ("top_logprobs_num", top),
        ("max_new_tokens", "max_tokens"),
        ("min_new_tokens", "min_tokens"),
        ("seeds", "seed"),
    ];
    answer(app, Asked { prompts, usual_new_tokens, streams: stream == Some(true), form, names })
        .await
}

/// Continues each prompt.
#[utoipa::path(
    post, path = "/v1/completions", request_body = CompletionRequest,
    responses((status = 200, description = "A completion, or a stream of events"), (status = "default", body = Failure)),
)]
pub async fn completions(
    State(app): Shared,
    body::Fields(body): body::Fields<CompletionRequest>,
) -> Result<Response, Failure> {
    let (fields, form) = body.common(&app, false)?;
    let form =
        Choices { has_log_probs: body.logprobs.is_some(), echoes: body.echo == Some(true), ..form };
    let reports = Reports {
        prompt_from: (form.has_log_probs && form.echoes).then_some(0),
        top: body.logprobs.unwrap_or(0),
        ..Reports::default()
    };
    let (all, most) =
        (body.prompt.map_or(Vec::new(), Each::into_vec), app.options.max_queued_requests);
    if !(1..=most).contains(&all.len()) {
        return Err(Failure::of_field("prompt", format!("must have from 1 to {most} prompts")));
    }
    let prompts = all.into_iter().map(|prompt| match prompt {
        Prompt::Text(text) => Fields { prompts: Some(vec![text]), ..fields.clone() },
        Prompt::Ids(ids) => Fields { input_ids: Some(vec![ids]), ..fields.clone() },
    });
    reply(app, prompts.map(|own| (own, reports.clone())).collect(), form, body.stream).await
}

/// Writes the assistant's next turn.
#[utoipa::path(
    post, path = "/v1/chat/completions", request_body = ChatRequest,
    responses((status = 200, description = "A chat completion, or a stream of events"), (status = "default", body = Failure)),
)]
pub async fn chat(
    State(app): Shared,
    body::Fields(body): body::Fields<ChatRequest>,
) -> Result<Response, Failure> {
    let (fields, form) = body.common(&app, true)?;
    let form = Choices { has_log_probs: body.logprobs == Some(true), ..form };
    if body.top_logprobs > Some(0) && !form.has_log_probs {
        return Err(Failure::of_field("top_logprobs", "needs logprobs to be true"));
    }
    let mut fields = Fields {
        messages: Some(vec![body.messages.unwrap_or_default()]),
        input_ids: body.input_ids.map(|own| vec![own]),
        chat_template_kwargs: body.chat_template_kwargs,
        max_new_tokens: body.max_completion_tokens.or(fields.max_new_tokens),
        ..fields
    };
    app.language()?.advise(&mut fields);
    let reports = Reports { top: body.top_logprobs.unwrap_or(0), ..Reports::default() };
    reply(app, vec![(fields, reports)], form, body.stream).await
}
