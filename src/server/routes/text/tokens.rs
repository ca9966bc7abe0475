//! SGLang's routes between text and tokens.

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::{Each, check_rest};
use crate::error::Result;
use crate::server::body::Fields;
use crate::server::routes::borrowed::check_model;
use crate::server::{Failure, Shared, off_thread};

#[derive(Deserialize, ToSchema)]
pub struct Tokenize {
    model: Option<String>,
    prompt: Option<Each<String>>,
    #[schema(value_type = Option<Vec<Object>>)]
    messages: Option<Vec<Value>>,
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
    /// True by default for a prompt. A template writes its own.
    add_special_tokens: Option<bool>,
    #[serde(flatten)]
    #[schema(ignore)]
    rest: Map<String, Value>,
}

/// The tokens of a prompt, of several, or of a conversation.
#[utoipa::path(post, path = "/tokenize", request_body = Tokenize, responses((status = 200, body = Object), (status = "default", body = Failure)))]
pub async fn tokenize(
    State(app): Shared,
    Fields(body): Fields<Tokenize>,
) -> Result<Json<Value>, Failure> {
    let language = app.language()?.clone();
    check_model(&app, body.model.as_deref()).and(check_rest(&body.rest))?;
    if body.prompt.is_some() == body.messages.is_some() {
        return Err(Failure::of_field("prompt", "or messages is needed, but not both"));
    }
    let work = move || {
        let encode = |text: &String| {
            language
                .vocabulary
                .encode(text, body.add_special_tokens.unwrap_or(body.prompt.is_some()))
        };
        let one = |text| encode(text).map(|ids| (json!(ids.len()), json!(ids)));
        let (count, tokens) = match &body.prompt {
            Some(Each::One(text)) => one(text)?,
            Some(Each::Listed(all)) => {
                let all = all.iter().map(encode).collect::<Result<Vec<_>>>()?;
                (all.iter().map(Vec::len).collect(), json!(all))
            }
            None => one(&language.template.render(
                &body.messages.unwrap_or_default(),
                &body.chat_template_kwargs.unwrap_or_default(),
            )?)?,
        };
        Ok(json!({"tokens": tokens, "count": count, "max_model_len": language.context}))
    };
    // A long text takes a hundred times its size while it is worked on, so they take turns.
    let _turn = app.decoding.lock().await;
    Ok(Json(
        off_thread(work)
            .await
            .map_err(|error| Failure::from(error).among(&[("messages", "messages")]))?,
    ))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Detokenize {
    model: Option<String>,
    tokens: Each<Vec<u32>>,
    /// True by default.
    skip_special_tokens: Option<bool>,
}

/// The text of a list of tokens, or of several.
#[utoipa::path(post, path = "/detokenize", request_body = Detokenize, responses((status = 200, body = Object), (status = "default", body = Failure)))]
pub async fn detokenize(
    State(app): Shared,
    Fields(body): Fields<Detokenize>,
) -> Result<Json<Value>, Failure> {
    let language = app.language()?.clone();
    check_model(&app, body.model.as_deref())?;
    let work = move || {
        let decode = |ids: &Vec<u32>| {
            language.check_ids("tokens", ids)?;
            language
                .vocabulary
                .decode(ids, body.skip_special_tokens != Some(false))
                .map(Value::from)
        };
        match &body.tokens {
            Each::One(ids) => decode(ids),
            Each::Listed(all) if all.is_empty() => Ok("".into()),
            Each::Listed(all) => all.iter().map(decode).collect(),
        }
    };
    let text = off_thread(work)
        .await
        .map_err(|error| Failure::from(error).among(&[("tokens", "tokens")]))?;
    Ok(Json(json!({"text": text})))
}
