//! SGLang's routes between text and tokens.

use std::collections::BTreeMap;

use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::prompts::{Prompt, Prompts};
use super::structured::show_tools;
use super::{Each, check_rest, messages, set_switch};
use crate::error::{Result, failed, invalid};
use crate::memory::JsonSize;
use crate::request::{RequestFields, TextBytes, render_chat};
use crate::server::body::{self, JsonBody, Replies, Reply};
use crate::server::routes::models::named_adapters;
use crate::server::{Scope, check_field};

/// A token's piece, its decoded copies and its text in the reply. Runs of spaces make long tokens.
const DECODING_BYTES_PER_TOKEN: f64 = 400.0;

/// One value for one prompt, and a list for a batch.
fn shaped<T>(mut values: Vec<T>, is_batch: bool) -> Each<T> {
    if is_batch { Each::Listed(values) } else { Each::One(values.swap_remove(0)) }
}

fn reply(json: &impl Serialize) -> Result<Response> {
    let text =
        serde_json::to_vec(json).map_err(|error| failed!("cannot write the reply: {error}"))?;
    Ok(body::streamed("application/json", vec![text]))
}

#[derive(Deserialize, ToSchema)]
pub struct Tokenize {
    model: Option<String>,
    prompt: Option<Prompts>,
    #[schema(value_type = Option<Vec<Object>>)]
    messages: Option<Vec<Value>>,
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<BTreeMap<String, Value>>,
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<Value>>,
    continue_final_message: Option<bool>,
    add_generation_prompt: Option<bool>,
    /// True by default for a prompt. A template writes its own.
    add_special_tokens: Option<bool>,
    #[serde(flatten)]
    #[schema(ignore)]
    rest: Map<String, Value>,
}

/// The tokens of a prompt, of several, or of a conversation.
#[utoipa::path(post, path = "/tokenize", request_body = Tokenize, responses(Replies))]
pub async fn tokenize(scope: Scope, JsonBody(mut body): JsonBody<Tokenize>) -> Reply<Response> {
    #[derive(Serialize)]
    struct Tokenized {
        tokens: Each<Vec<u32>>,
        count: Each<usize>,
        max_model_len: usize,
    }
    let language = scope.app.language()?.clone();
    named_adapters(&scope.app, body.model.as_deref()).and(check_rest(&body.rest))?;
    let has_one_input = body.prompt.is_some() != body.messages.is_some();
    check_field("prompt", has_one_input, "or messages is needed, but not both")?;
    if let Some(tools) = body.tools.take().filter(|tools| !tools.is_empty()) {
        show_tools(&mut body.chat_template_kwargs, tools)?;
    }
    let measure = move |_: &Scope| -> Result<_> {
        let conversation = JsonSize::of_value(&(&body.messages, &body.chat_template_kwargs)).bytes;
        let text = body.prompt.as_ref().map_or(TextBytes::of([conversation]), Prompts::text_bytes);
        Ok((text.scratch_bytes(), body))
    };
    let (scratch, mut body) = scope.compute(0.0, measure).await?;
    let work = move |scope: &Scope| {
        let adds_special = body.add_special_tokens.unwrap_or(body.prompt.is_some());
        set_switch(
            &mut body.chat_template_kwargs,
            "add_generation_prompt",
            body.add_generation_prompt,
        );
        let fields = RequestFields {
            chat_template_kwargs: body.chat_template_kwargs,
            continue_final_message: body.continue_final_message,
            ..RequestFields::default()
        };
        let prompts = match body.prompt {
            Some(prompts) => prompts,
            None => {
                let messages = messages::for_template(scope, body.messages.unwrap_or_default())?;
                Prompts::One(Prompt::Text(render_chat(&language, &messages, &fields)?))
            }
        };
        let encode = |prompt: &Prompt| {
            let not_text = || invalid!(field = "prompt", "prompt must be text");
            language.tokenizer.encode(prompt.text().ok_or_else(not_text)?, adds_special)
        };
        let tokens = prompts.as_slice().iter().map(encode).collect::<Result<Vec<_>>>()?;
        reply(&Tokenized {
            count: shaped(tokens.iter().map(Vec::len).collect(), prompts.is_batch()),
            tokens: shaped(tokens, prompts.is_batch()),
            max_model_len: language.context_length,
        })
    };
    scope.compute(scratch, work).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Detokenize {
    model: Option<String>,
    tokens: Prompts,
    /// True by default.
    skip_special_tokens: Option<bool>,
}

/// The text of a list of tokens, or of several.
#[utoipa::path(post, path = "/detokenize", request_body = Detokenize, responses(Replies))]
pub async fn detokenize(scope: Scope, JsonBody(body): JsonBody<Detokenize>) -> Reply<Response> {
    #[derive(Serialize)]
    struct Detokenized {
        text: Each<String>,
    }
    let language = scope.app.language()?.clone();
    named_adapters(&scope.app, body.model.as_deref())?;
    let tokens: usize =
        body.tokens.as_slice().iter().filter_map(Prompt::ids).map(<[u32]>::len).sum();
    let work = move |_: &Scope| {
        let decode = |prompt: &Prompt| {
            let not_ids = || invalid!(field = "tokens", "tokens must be token ids");
            let ids = prompt.ids().ok_or_else(not_ids)?;
            language.check_ids("tokens", ids).map_err(|error| error.for_field("tokens"))?;
            language.tokenizer.decode(ids, body.skip_special_tokens != Some(false))
        };
        let texts = body.tokens.as_slice().iter().map(decode).collect::<Result<Vec<_>>>()?;
        if texts.is_empty() {
            return reply(&json!({"text": ""}));
        }
        reply(&Detokenized { text: shaped(texts, body.tokens.is_batch()) })
    };
    scope.compute(DECODING_BYTES_PER_TOKEN * tokens as f64, work).await
}
