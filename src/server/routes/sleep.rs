//! Sleep and wake, as SGLang's and vLLM's clients ask for them. There is one state behind both.

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::{IntoParams, ToSchema};

use crate::engine::{Change, EngineStatus, InFlight};
use crate::error::from_json;
use crate::runner::MemoryTag;
use crate::server::body::{JsonBody, Query, Replies, Reply};
use crate::server::form::in_field;
use crate::server::{App, Failure, Shared, check_field};

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Accepted requests finish first.
    Wait,
    Abort,
    /// Accepted requests start again after waking.
    Keep,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Sleep {
    /// Left out, null or empty: everything.
    tags: Option<Vec<MemoryTag>>,
    /// 2 discards the weights that updates have replaced.
    level: Option<u8>,
    mode: Option<Mode>,
    abort_all_requests: Option<bool>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct SleepQuery {
    level: Option<u8>,
    #[param(inline)]
    mode: Option<Mode>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Wake {
    /// Left out, null or empty: everything.
    tags: Option<Vec<MemoryTag>>,
}

async fn fall_asleep(app: &App, body: Sleep) -> Result<EngineStatus, Failure> {
    check_field("level", matches!(body.level, None | Some(1 | 2)), "must be 1 or 2")?;
    let in_flight = match (body.mode, body.abort_all_requests) {
        (Some(Mode::Abort), _) | (_, Some(true)) => InFlight::Abort,
        (Some(Mode::Keep), _) => InFlight::Restart,
        (Some(Mode::Wait) | None, _) => InFlight::Finish,
    };
    let tags = body.tags.unwrap_or_default();
    Ok(app.change(Change::Sleep { tags, discards: body.level == Some(2) }, in_flight).await?)
}

fn reply(status: EngineStatus) -> Json<Value> {
    let message = status.why_not_ready.as_deref().unwrap_or("the engine is awake");
    Json(json!({"success": true, "message": message, "sleeping": !status.asleep.is_empty()}))
}

/// Gives memory back, once accepted requests have finished.
#[utoipa::path(post, path = "/release_memory_occupation", request_body = Sleep, responses(Replies))]
pub async fn release(State(app): Shared, JsonBody(body): JsonBody<Sleep>) -> Reply {
    fall_asleep(&app, body).await.map(reply)
}

/// Takes the memory back.
#[utoipa::path(post, path = "/resume_memory_occupation", request_body = Wake, responses(Replies))]
pub async fn resume(State(app): Shared, JsonBody(body): JsonBody<Wake>) -> Reply {
    Ok(reply(app.change(Change::Wake(body.tags.unwrap_or_default()), InFlight::Finish).await?))
}

/// vLLM's name for `/release_memory_occupation`.
#[utoipa::path(
    post, path = "/sleep", params(SleepQuery),
    responses((status = 200, description = "It is asleep"), (status = "default", body = Failure)),
)]
pub async fn sleep(
    State(app): Shared,
    Query(query): Query<SleepQuery>,
    JsonBody(body): JsonBody<Sleep>,
) -> Reply<()> {
    let body = Sleep { level: query.level.or(body.level), mode: query.mode.or(body.mode), ..body };
    fall_asleep(&app, body).await.map(drop)
}

/// vLLM's name for `/resume_memory_occupation`.
#[utoipa::path(
    post, path = "/wake_up", params(("tags" = Option<Vec<MemoryTag>>, Query)),
    responses((status = 200, description = "The tags are awake"), (status = "default", body = Failure)),
)]
pub async fn wake_up(
    State(app): Shared,
    Query(query): Query<Vec<(String, String)>>,
    JsonBody(body): JsonBody<Wake>,
) -> Reply<()> {
    let mut tags = body.tags.unwrap_or_default();
    for (name, tag) in query {
        check_field(&name, name == "tags", "is not a parameter of this route")?;
        if !tag.is_empty() {
            tags.push(from_json(tag.into()).map_err(in_field("tags"))?);
        }
    }
    Ok(app.change(Change::Wake(tags), InFlight::Finish).await.map(drop)?)
}

/// True while any tag is asleep.
#[utoipa::path(get, path = "/is_sleeping", responses((status = 200, body = Object), (status = 503, body = Failure)))]
pub async fn is_sleeping(State(app): Shared) -> Reply {
    Ok(Json(json!({"is_sleeping": !app.engine()?.status().asleep.is_empty()})))
}
