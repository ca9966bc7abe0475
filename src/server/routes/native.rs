//! Rollouts, replays, encoding and decoding, as tensor messages.

use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::stream;
use crate::engine::{EngineRequest, Hooks};
use crate::error::{Result, failed, from_json};
use crate::files;
use crate::memory::Limits;
use crate::pipelines::Pipeline;
use crate::request::{
    self, Arrays, DiffusionParams, Lora, Message, Output, Params, Provenance, RawRequest, Replay,
    ReplayOptions, RequestFields, Trajectory,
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

pub fn pieces(json: &impl Serialize, tensors: Arrays) -> Result<Vec<Vec<u8>>> {
    Message::pieces(json, tensors).map_err(|error| failed!("cannot write the reply: {error}"))
}

pub fn reply(json: &impl Serialize, tensors: Arrays) -> Result<Response> {
    Ok(streamed(TENSORS, pieces(json, tensors)?))
}

/// Samples groups of trajectories.
#[utoipa::path(
    post, path = "/v1/rollouts",
    request_body(content((RequestFields = "application/json"), (TensorMessage = "application/x-safetensors"))),
    responses(
        (
            status = 200, description = "A trajectory, or with `stream` one for each prompt",
            content((TensorMessage = "application/x-safetensors"), (TensorMessage = "application/x-rollflow-stream")),
        ),
        (status = "default", body = Failure),
    ),
)]
pub async fn rollouts(scope: Scope, mut upload: Upload) -> Reply<Response> {
    let _permit = upload.permit.take();
    let request = upload.parse(&scope, RawRequest::from_bytes).await?;
    let params = scope.check(request).await?;
    if params.fields().stream == Some(true) {
        return stream::groups(scope, params).await;
    }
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
    /// `means`, `velocities`, or both with a comma between.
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
    let names = query.outputs.iter().flat_map(|list| list.split_terminator(','));
    let outputs = names.map(|name| match name {
        "means" => Ok(Output::Means),
        "velocities" => Ok(Output::Velocities),
        _ => Err(Failure::of_field("outputs", "can only be `means` and `velocities`")),
    });
    let outputs = outputs.collect::<Reply<Vec<_>>>()?;
    let _permit = upload.permit.take();
    let trajectory = upload.parse(&scope, Trajectory::from_bytes).await?;
    let lora = query.lora.map(|text| adapters(&text, &trajectory.header.provenance)).transpose();
    let lora = lora.map_err(in_field("lora"))?;
    let check = move |scope: &Scope| {
        let engine = scope.app.engine()?;
        let options = ReplayOptions { outputs, lora };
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

/// Encodes prompts, and any images, into the conditions that a rollout takes.
#[utoipa::path(
    post, path = "/v1/encode",
    request_body(content((RequestFields = "application/json"), (TensorMessage = "application/x-safetensors"))),
    responses(
        (status = 200, description = "`conditions.NAME`", content_type = "application/x-safetensors"),
        (status = "default", body = Failure),
    ),
)]
pub async fn encode(scope: Scope, upload: Upload) -> Reply<Response> {
    run_stage(scope, upload, DiffusionParams::check_encode).await
}

/// Decodes the tensor `latents`, as a rollout decodes its last ones.
#[utoipa::path(
    post, path = "/v1/decode",
    request_body(content((TensorMessage = "application/x-safetensors"))),
    responses(
        (status = 200, description = "`pixels`", content_type = "application/x-safetensors"),
        (status = "default", body = Failure),
    ),
)]
pub async fn decode(scope: Scope, upload: Upload) -> Reply<Response> {
    run_stage(scope, upload, DiffusionParams::check_decode).await
}

async fn run_stage(
    scope: Scope,
    mut upload: Upload,
    check: fn(&Pipeline, Limits, RawRequest) -> Result<DiffusionParams>,
) -> Reply<Response> {
    let _permit = upload.permit.take();
    let request = upload.parse(&scope, RawRequest::from_bytes).await?;
    let check = move |scope: &Scope| {
        let engine = scope.app.engine()?;
        check(engine.model.pipeline()?, engine.limits, request)
    };
    let params = Params::Diffusion(scope.compute(0.0, check).await?.into());
    let output = scope.run(EngineRequest::new(&params, Hooks::default())).await?;
    let mut json = serde_json::json!(output.provenance);
    json["warnings"] = output.warnings.into();
    scope.compute(0.0, move |_| reply(&json, output.tensors)).await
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
