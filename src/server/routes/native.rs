//! Rollouts and replays, as tensor messages.

use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::engine::{EngineRequest, Hooks};
use crate::error::{Result, failed, from_json};
use crate::files;
use crate::request::{
    self, Arrays, Lora, Message, Provenance, RawRequest, Replay, ReplayOptions, RequestFields,
    Trajectory,
};
use crate::server::body::{Query, Reply, Upload, streamed};
use crate::server::form::in_field;
use crate::server::{Failure, Scope};

const TENSORS: &str = "application/x-safetensors";

/// A safetensors document whose metadata key `rollflow` holds a JSON object.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
#[expect(dead_code, reason = "it is only for the OpenAPI document")]
pub struct TensorMessage(Vec<u8>);

fn reply(json: &impl Serialize, tensors: Arrays) -> Result<Response> {
    let pieces = Message::pieces(json, tensors);
    Ok(streamed(TENSORS, pieces.map_err(|error| failed!("cannot write the reply: {error}"))?))
}

/// Samples groups of trajectories.
#[utoipa::path(
    post, path = "/v1/rollouts",
    request_body(content((RequestFields = "application/json"), (TensorMessage = "application/x-safetensors"))),
    responses(
        (status = 200, description = "A trajectory", content_type = "application/x-safetensors"),
        (status = "default", body = Failure),
    ),
)]
pub async fn rollouts(scope: Scope, mut upload: Upload) -> Reply<Response> {
    let _permit = upload.permit.take();
    let request = upload.parse(&scope, RawRequest::from_bytes).await?;
    let params = scope.check(request).await?;
    let output = scope.run(EngineRequest::new(&params, Hooks::default())).await?;
    let encode = move |_: &Scope| {
        let Trajectory { header, tensors } = params.into_trajectory(output)?;
        reply(&header, tensors)
    };
    scope.compute(0.0, encode).await
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ReplayQuery {
    /// In place of the trajectory's adapters: one's name, or a rollout's `lora` list as JSON. Empty or
    /// `[]` for the base model.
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
    scope: Scope,
    Query(query): Query<ReplayQuery>,
    mut upload: Upload,
) -> Reply<Response> {
    let means = match query.outputs.as_deref() {
        None | Some("") => false,
        Some("means") => true,
        Some(_) => return Err(Failure::of_field("outputs", "can only be `means`")),
    };
    let _permit = upload.permit.take();
    let trajectory = upload.parse(&scope, Trajectory::from_bytes).await?;
    let lora = query.lora.map(|text| adapters(&text, &trajectory.header.provenance)).transpose();
    let lora = lora.map_err(in_field("lora"))?;
    let check = move |scope: &Scope| {
        let engine = scope.app.engine()?;
        let options = ReplayOptions { means, lora };
        let params = request::check_replay(&engine.model, engine.limits, &trajectory, options);
        params.map(|params| (params, trajectory))
    };
    let (params, trajectory) = scope.compute(0.0, check).await?;
    let output = scope.run(EngineRequest::new(&params, Hooks::default())).await?;
    let encode = move |_: &Scope| {
        let Replay { summary, tensors } = Replay::new(&trajectory, output)?;
        reply(&summary, tensors)
    };
    scope.compute(0.0, encode).await
}

/// An adapter that is named without a scale keeps the one that it had in the rollout.
fn adapters(text: &str, rollout: &Provenance) -> Result<Vec<Lora>> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Named {
        name: String,
        scale: Option<f64>,
    }
    let named: Vec<Named> = match text {
        "" => Vec::new(),
        _ if text.starts_with('[') => from_json(files::parse_json(text)?)?,
        name => vec![Named { name: name.to_owned(), scale: None }],
    };
    Ok(named.iter().map(|lora| rollout.lora(&lora.name, lora.scale)).collect())
}
