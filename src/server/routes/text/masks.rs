//! What a grammar allowed, for a trainer that computes a rollout's log-probabilities itself.

use axum::response::Response;
use serde::Deserialize;
use utoipa::ToSchema;

use crate::request::{JsonSchema, RequestFields, grammar_masks};
use crate::server::body::{JsonBody, Reply};
use crate::server::routes::native;
use crate::server::{Failure, Scope, check_field};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct MaskRequest {
    json_schema: Option<JsonSchema>,
    regex: Option<String>,
    ebnf: Option<String>,
    /// One sample's completion.
    tokens: Vec<u32>,
}

/// The tokens that the grammar allows at each position of a completion. It also works during sleep.
#[utoipa::path(
    post, path = "/v1/grammar_masks", request_body = MaskRequest,
    responses(
        (status = 200, description = "`masks`, with a bit for each token", content_type = "application/x-safetensors"),
        (status = "default", body = Failure),
    ),
)]
pub async fn masks(scope: Scope, JsonBody(body): JsonBody<MaskRequest>) -> Reply<Response> {
    let language = scope.app.language()?.clone();
    let MaskRequest { json_schema, regex, ebnf, tokens } = body;
    check_field("tokens", tokens.len() <= language.context_length, "cannot fit the context")?;
    // The masks, and their copy in the reply.
    let bytes = 2.0 * tokens.len() as f64 * language.vocab_size.div_ceil(8) as f64;
    let work = move |_: &Scope| {
        let fields = RequestFields { json_schema, regex, ebnf, ..RequestFields::default() };
        let masks = grammar_masks(&language, &fields, &tokens)?;
        native::reply(&serde_json::json!({}), [("masks".to_owned(), masks)].into())
    };
    scope.compute(bytes, work).await
}
