//! Rollouts and replays, as tensor messages.

use std::borrow::Cow;

use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::engine::{Extras, Order, ar};
use crate::error::{Result, failed, from_json};
use crate::files;
use crate::memory::JsonSize;
use crate::rollout::request::{Fields, Lora};
use crate::rollout::{Arrays, Message, Request, Trajectory};
use crate::server::body::{Query, Upload, streamed};
use crate::server::{Failure, Scope};

const TENSORS: &str = "application/x-safetensors";

/// A safetensors document whose metadata key `rollflow` holds a JSON object.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
#[expect(dead_code, reason = "it is only for the OpenAPI document")]
pub struct TensorMessage(Vec<u8>);

async fn reply(
    scope: &Scope,
    json: impl Serialize + Send + 'static,
    tensors: Arrays,
) -> Result<Response, Failure> {
    let pieces = move |_: &Scope| {
        Message::pieces(&json, tensors).map_err(|error| failed!("cannot write the reply: {error}"))
    };
    Ok(streamed(TENSORS, scope.compute(0.0, pieces).await?))
}

/// So that the engine's thread need not tokenize.
async fn tokenized(scope: &Scope, request: Request) -> Result<Request, Failure> {
    let Ok(language) = scope.app.language().cloned() else { return Ok(request) };
    let limits = scope.app.service()?.limits();
    let measure = move |_: &Scope| -> Result<_> {
        let fields = &request.fields;
        let conversations =
            fields.messages.iter().flatten().map(|messages| JsonSize::of_value(messages).bytes);
        let variables = JsonSize::of_value(&fields.chat_template_kwargs).bytes;
        let sizes = fields.prompts.iter().flatten().map(String::len).chain(conversations);
        Ok((ar::TextBytes::of(sizes.map(|size| size + variables)), request))
    };
    let (text, mut request) = scope.compute(0.0, measure).await?;
    let scratch = text.tokenizing_bytes(&language);
    scope
        .compute(scratch, move |scope| -> Result<_> {
            request.fields = ar::resolve(&language, limits, request.fields, ar::DEFAULT_LENGTH)?;
            // The body is gone, and lists of ids take far less than was reserved for parsing them.
            scope.release(scope.reserved() - request.fields.heap_bytes());
            Ok(request)
        })
        .await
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
pub async fn rollouts(scope: Scope, mut upload: Upload) -> Result<Response, Failure> {
    let _permit = upload.permit.take();
    let blame = |failure: Failure| {
        failure.among(&Fields::NAMES.iter().map(|&name| (name, name)).collect::<Vec<_>>())
    };
    let request = upload.parse(&scope, Request::from_bytes).await.map_err(blame)?;
    let request = tokenized(&scope, request).await.map_err(blame)?;
    let outcome =
        scope.run(Order::Rollout(Cow::Owned(request), Extras::default())).await.map_err(blame)?;
    let (Trajectory { header, tensors }, _) = outcome.rolled()?;
    reply(&scope, header, tensors).await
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
) -> Result<Response, Failure> {
    let means = match query.outputs.as_deref() {
        None | Some("") => false,
        Some("means") => true,
        Some(_) => return Err(Failure::of_field("outputs", "can only be `means`")),
    };
    let _permit = upload.permit.take();
    let trajectory = upload.parse(&scope, Trajectory::from_bytes).await?;
    let lora = query.lora.map(|text| adapters(&text, &trajectory)).transpose();
    let lora = lora.map_err(|error| Failure::from(error.within("lora")))?;
    let order = Order::Replay { trajectory: Cow::Owned(trajectory), means, lora };
    let replay =
        scope.run(order).await.map_err(|failure| failure.among(&[("lora", "lora")]))?.replayed()?;
    reply(&scope, replay.summary, replay.tensors).await
}

/// An adapter that is named without a scale keeps the one that it had in the rollout.
fn adapters(text: &str, trajectory: &Trajectory) -> Result<Vec<Lora>> {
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
    Ok(named.iter().map(|lora| trajectory.lora(&lora.name, lora.scale)).collect())
}
