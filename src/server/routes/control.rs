//! Aborting, pausing and flushing, as SGLang's clients ask for them.

use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::{IntoParams, ToSchema};

use crate::engine::PauseMode;
use crate::server::body::{JsonBody, Query, Replies, Reply};
use crate::server::{Failure, Shared};

const FLUSH_RETRY: Duration = Duration::from_millis(20);

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Abort {
    /// A rollout's `id`, or another route's `rid`.
    #[serde(alias = "id")]
    rid: Option<String>,
    abort_all: Option<bool>,
}

/// Ends a request, or all of them. Each is answered 409, or on the routes for text with its tokens so far.
#[utoipa::path(
    post, path = "/abort_request", request_body = Abort,
    responses((status = 200, description = "They have ended"), (status = "default", body = Failure)),
)]
pub async fn abort_request(State(app): Shared, JsonBody(body): JsonBody<Abort>) -> Reply<()> {
    let chosen = match body.abort_all {
        Some(true) => None,
        _ if body.rid.as_ref().is_none_or(String::is_empty) => return Ok(()),
        _ => body.rid,
    };
    app.engine()?.abort(chosen.as_deref(), "the request was aborted").await;
    Ok(())
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Pausing {
    mode: Option<PauseMode>,
}

/// Stops work. New requests wait.
#[utoipa::path(post, path = "/pause_generation", request_body = Pausing, responses(Replies))]
pub async fn pause_generation(State(app): Shared, JsonBody(body): JsonBody<Pausing>) -> Reply {
    app.engine()?.pause(body.mode.unwrap_or_default()).await?;
    Ok(Json(json!({"status": "ok", "message": "paused"})))
}

/// Ends a pause.
#[utoipa::path(post, path = "/continue_generation", responses(Replies))]
pub async fn continue_generation(State(app): Shared, _: JsonBody<Value>) -> Reply {
    app.engine()?.resume().await?;
    Ok(Json(json!({"status": "ok", "message": "running"})))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Flush {
    /// Seconds to wait for the engine to be idle.
    timeout: Option<f64>,
}

/// Forgets encoded prompts, and a language model's prefixes.
#[utoipa::path(
    method(get, post), path = "/flush_cache", params(Flush),
    responses((status = 200, body = String), (status = 400, description = "Requests are under way")),
)]
pub async fn flush_cache(
    State(app): Shared,
    Query(query): Query<Flush>,
) -> Reply<(StatusCode, &'static str)> {
    let start = Instant::now();
    let timeout = query.timeout.unwrap_or(0.0).min(app.options.request_timeout);
    while !app.engine()?.flush_cache().await? {
        if start.elapsed().as_secs_f64() >= timeout {
            let refusal = "The cache was not flushed: requests are under way.\n";
            return Ok((StatusCode::BAD_REQUEST, refusal));
        }
        tokio::time::sleep(FLUSH_RETRY).await;
    }
    Ok((StatusCode::OK, "Cache flushed.\n"))
}
