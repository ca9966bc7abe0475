//! Rollouts and replays, as tensor messages.

use std::borrow::Cow;

use axum::extract::State;

use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::engine::{Extras, Order, ar};
use crate::error::{Result, failed};
use crate::rollout::request::Fields;
use crate::rollout::{Arrays, Message, Request, Trajectory};
use crate::server::body::{Query, Upload, streamed};
use crate::server::{App, Failure, Shared, off_thread};

const TENSORS: &str = "application/x-safetensors";

/// A safetensors document whose metadata key `rollflow` holds a JSON object.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
#[expect(dead_code, reason = "it is only for the OpenAPI document")]
pub struct TensorMessage(Vec<u8>);

async fn reply(
    app: &App,
    json: impl Serialize + Send + 'static,
    tensors: Arrays,
) -> Result<Response, Failure> {
    let pieces = move || {
        Message::pieces(&json, tensors).map_err(|error| failed!("cannot write the reply: {error}"))
    };
    Ok(streamed(app, TENSORS, off_thread(pieces).await?))
}

/// Samples groups of trajectories.
#[utoipa::path(
    post, path = "/v1/rollouts",
    request_body(content((Fields = "application/json"), (TensorMessage = "application/x-safetensors"))),
    responses(
        (status = 200, description = "A trajectory", content_type = "application/x-safetensors"),
        (status = "default", body = Failure),
    ),
)]
pub async fn rollouts(State(app): Shared, upload: Upload) -> Result<Response, Failure> {
    let Upload { bytes, room: _room } = upload;
    let blame = |failure: Failure| {
        failure.among(&Fields::NAMES.iter().map(|&name| (name, name)).collect::<Vec<_>>())
    };
    let (model, limits) = (app.service()?.model.clone(), app.service()?.limits());
    let read = move || {
        let mut request = Request::from_bytes(&bytes)?;
        // So that the engine's thread need not tokenize.
        if let Ok(language) = model.language() {
            request.fields = ar::resolve(language, limits, request.fields, ar::USUAL_NEW_TOKENS)?;
        }
        Ok(request)
    };
    let request = off_thread(read).await.map_err(|error| blame(error.into()))?;
    let outcome =
        app.run(Order::Rollout(Cow::Owned(request), Extras::default())).await.map_err(blame)?;
    let (Trajectory { header, tensors }, _) = outcome.rolled()?;
    reply(&app, header, tensors).await
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ReplayQuery {
    /// One adapter in place of the trajectory's; empty for the base model.
    lora: Option<String>,
    /// `means` adds each step's mean.
    outputs: Option<String>,
}

/// Scores a trajectory under the current weights.
#[utoipa::path(
    post, path = "/v1/replays", params(ReplayQuery),
    request_body(content((TensorMessage = "application/x-safetensors")), description = "A trajectory"),
    responses(
        (status = 200, description = "`log_probs`, and the drift", content_type = "application/x-safetensors"),
        (status = "default", body = Failure),
    ),
)]
pub async fn replays(
    State(app): Shared,
    Query(query): Query<ReplayQuery>,
    upload: Upload,
) -> Result<Response, Failure> {
    let means = match query.outputs.as_deref() {
        None | Some("") => false,
        Some("means") => true,
        Some(_) => return Err(Failure::of_field("outputs", "can only be `means`")),
    };
    let Upload { bytes, room: _room } = upload;
    let trajectory = off_thread(move || Trajectory::from_bytes(&bytes)).await?;
    let only = |name: String| (!name.is_empty()).then(|| trajectory.lora(&name, None));
    let lora = query.lora.map(|name| only(name).into_iter().collect());
    let order = Order::Replay { trajectory: Cow::Owned(trajectory), means, lora };
    let replay =
        app.run(order).await.map_err(|failure| failure.among(&[("lora", "lora")]))?.replayed()?;
    reply(&app, replay.summary, replay.tensors).await
}
