//! The routes of a weight sync, the weight version and the checksums.
//!
//! A route stages its bucket and hands it to the state machine in `weight_sync.rs`.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::native::TensorMessage;
use crate::engine::{Change, InFlight, component_checksums, parameter_checksum};
use crate::error::{failed, invalid, listed};
use crate::server::body::{self, JsonBody, Replies, Reply};
use crate::server::bucket::{Bucket, BucketFields};
use crate::server::weight_sync::{BucketGuard, CommitOptions, Event, Update, Version};
use crate::server::{App, Failure, Scope, Shared, check_field};
use crate::weights::{ChecksumKind, StagedWeights};

fn success(message: &str) -> Reply {
    Ok(Json(json!({"success": true, "message": message})))
}

pub(super) fn in_flight(abort_all_requests: Option<bool>) -> InFlight {
    if abort_all_requests == Some(true) { InFlight::Abort } else { InFlight::Finish }
}

fn summary(app: &App, weights: &StagedWeights) -> Result<String, Failure> {
    let components = weights.components(&app.engine()?.updater.catalog).join(", ");
    let unused = match weights.unused {
        0 => String::new(),
        count => format!("; {count} more are of parts that are never run"),
    };
    Ok(format!("{} tensors of [{components}]{unused}", weights.count()))
}

/// Hands an update to the engine, which applies it once the running requests have ended.
async fn commit(app: &App, Update { weights, options, .. }: Update) -> Reply {
    let summary = summary(app, &weights)?;
    if weights.count() == 0 {
        return Err(invalid!("the update has no tensors that the model uses").into());
    }
    let change = Change::Weights(weights, options.weight_version.map(String::from));
    let status = app.change(change, in_flight(options.abort_all_requests)).await?;
    Ok(Json(json!({
        "success": true, "message": format!("committed {summary}"), "weight_version": status.version,
        "missing": status.why_not_ready.as_ref().filter(|_| status.asleep.is_empty()),
    })))
}

/// Commits an update that the state machine has released. This runs in a separate task, so that the
/// machine leaves `Committing` even if the caller hangs up or the commit panics.
async fn commit_sync(app: Arc<App>, update: Update, may_retry: bool) -> Reply {
    let panicked = |_| failed!("a fault in rollflow: a panic");
    let may_retry = may_retry && update.weights.count() > 0;
    let weight_sync = app.weight_sync.clone();
    let commit = tokio::spawn(async move { commit(&app, update).await });
    let finish = tokio::spawn(async move {
        let reply = commit.await;
        weight_sync.finish_commit(may_retry && !matches!(reply, Ok(Ok(_))))?;
        reply.map_err(panicked)?
    });
    finish.await.map_err(panicked)?
}

fn admit_bucket(app: &App) -> crate::Result<Option<BucketGuard>> {
    app.engine()?.updater.check_takes_weights()?;
    app.weight_sync.admit_bucket()
}

/// Adds a bucket to the open sync, or commits it if there is none.
async fn deliver(app: &App, guard: Option<BucketGuard>, bucket: Update) -> Reply {
    let Some(guard) = guard else { return commit(app, bucket).await };
    let summary = summary(app, &bucket.weights)?;
    guard.deliver(bucket)?;
    success(&format!("staged {summary}"))
}

/// Replaces the weights in a tensor message, or in a bucket that a manifest describes.
#[utoipa::path(
    post, path = "/update_weights_from_tensor",
    request_body(content((BucketFields = "application/json"), (TensorMessage = "application/x-safetensors"))),
    responses(Replies),
)]
pub async fn from_tensor(State(app): Shared, scope: Scope, request: Request) -> Reply {
    // The bucket is admitted first, so that a body that breaks off fails its sync. The body is read
    // even after a refusal, which a client that is still sending would not hear.
    let guard = admit_bucket(&app);
    let upload = body::read(request, body::BodyKind::JsonOrTensors).await?;
    let guard = guard?;
    let _permit = upload.permit;
    let parse = move |scope: &Scope| {
        body::reserve_json(scope, &upload.bytes).and_then(|()| Bucket::parse(upload.bytes))
    };
    let mut update = scope.compute(0.0, parse).await?.stage(&scope).await?;
    let placements = std::mem::take(&mut update.weights.placements);
    let mut reply = deliver(&app, guard, update).await?;
    reply["placements"] = json!(placements);
    Ok(reply)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct FromDisk {
    /// A folder in the diffusers layout, or a hub id.
    model_path: String,
    /// By default, the loaded components that it has folders for.
    target_modules: Option<Vec<String>>,
    weight_version: Option<Version>,
    abort_all_requests: Option<bool>,
    /// Ignored: stale caches are cleared without being asked.
    #[serde(rename = "flush_cache")]
    _flush_cache: Option<bool>,
    load_format: Option<String>,
}

/// Replaces whole components with a checkpoint's.
#[utoipa::path(post, path = "/update_weights_from_disk", request_body = FromDisk, responses(Replies))]
pub async fn from_disk(
    State(app): Shared,
    scope: Scope,
    body: Result<JsonBody<FromDisk>, Failure>,
) -> Reply {
    let guard = admit_bucket(&app)?;
    let JsonBody(body) = body?;
    let is_known = matches!(body.load_format.as_deref(), None | Some("auto" | "safetensors"));
    check_field("load_format", is_known, "must be auto or safetensors")?;
    let FromDisk { model_path, target_modules: targets, .. } = body;
    let staging =
        scope.stage(move |updater| updater.stage_checkpoint(&model_path, targets.as_deref()));
    let weights = staging.await?;
    let options = CommitOptions::new(body.weight_version, body.abort_all_requests);
    deliver(&app, guard, Update { weights, options, is_adapter: false }).await
}

/// Holds back the updates that follow until `/end_weight_update`.
#[utoipa::path(post, path = "/begin_weight_update", request_body = CommitOptions, responses(Replies))]
pub async fn begin(State(app): Shared, JsonBody(options): JsonBody<CommitOptions>) -> Reply {
    app.engine()?.updater.check_takes_weights()?;
    app.weight_sync.begin(options)?;
    success("the update is open")
}

/// Commits the staged updates together. If that fails, they stay staged for another call.
#[utoipa::path(post, path = "/end_weight_update", request_body = CommitOptions, responses(Replies))]
pub async fn end(State(app): Shared, JsonBody(options): JsonBody<CommitOptions>) -> Reply {
    app.engine()?.updater.check_takes_weights()?;
    let update = app.weight_sync.handle(Event::End { options })?.update.unwrap_or_default();
    commit_sync(app, update, true).await
}

/// Drops the staged updates.
#[utoipa::path(post, path = "/abort_weight_update", responses(Replies))]
pub async fn abort(State(app): Shared, _: JsonBody<Value>) -> Reply {
    app.weight_sync.abort()?;
    success("no update is open")
}

/// How the Python package's SGLang and UniRL front ends feed the state machine. The reply has a
/// `weight_version` if weights were committed, or `load_adapter` if the caller is to commit its adapter.
pub async fn event(State(app): Shared, JsonBody(event): JsonBody<Event>) -> Reply {
    let outcome = app.weight_sync.handle(event)?;
    let mut reply = match outcome.update {
        None => Json(json!({})),
        Some(Update { options, is_adapter: true, .. }) => {
            app.weight_sync.finish_commit(false)?;
            Json(json!({"load_adapter": {
                "weight_version": options.weight_version.map(String::from),
                "abort_all_requests": options.abort_all_requests,
            }}))
        }
        Some(update) => commit_sync(app, update, false).await?,
    };
    reply["sync_id"] = outcome.sync_id.into();
    reply["is_staging"] = outcome.is_staging.into();
    Ok(reply)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewVersion {
    new_version: Version,
    /// True unless it is given, as in SGLang.
    abort_all_requests: Option<bool>,
}

/// Renames the current weights.
#[utoipa::path(post, path = "/update_weight_version", request_body = NewVersion, responses(Replies))]
pub async fn set_version(State(app): Shared, JsonBody(body): JsonBody<NewVersion>) -> Reply {
    let in_flight = in_flight(body.abort_all_requests.or(Some(true)));
    let version = app.change(Change::Version(body.new_version.into()), in_flight).await?.version;
    Ok(Json(json!({"success": true, "message": "the version is set", "new_version": version})))
}

/// The version of the last commit.
#[utoipa::path(get, path = "/get_weight_version", responses((status = 200, body = Object), (status = 503, body = Failure)))]
pub async fn get_version(State(app): Shared) -> Reply {
    Ok(Json(json!({"weight_version": app.engine()?.status().version})))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Checksums {
    module_names: Option<Vec<String>>,
}

/// For each component, SHA-256 of its tensors' names and bytes, in the order of the names.
#[utoipa::path(post, path = "/get_weights_checksum", request_body = Checksums, responses(Replies))]
pub async fn checksums(State(app): Shared, JsonBody(body): JsonBody<Checksums>) -> Reply {
    let names = body.module_names;
    let checksums = app
        .engine()?
        .with_executor(move |executor| component_checksums(executor, names.as_deref()));
    Ok(Json(checksums.await?.into_iter().collect()))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Checker {
    target_module: String,
    /// By name, SHA-256 of the type and the shape as Python prints them, and the bytes.
    #[serde(default)]
    expected_named_tensors_sha256: BTreeMap<String, String>,
    /// The same with word sums in place of the bytes, which a GPU can compute.
    #[serde(default)]
    expected_fingerprints: BTreeMap<String, String>,
}

/// Succeeds if every named tensor has its checksum.
#[utoipa::path(post, path = "/update_weights_from_tensor_checker", request_body = Checker, responses(Replies))]
pub async fn checker(State(app): Shared, JsonBody(body): JsonBody<Checker>) -> Reply {
    let count = body.expected_named_tensors_sha256.len() + body.expected_fingerprints.len();
    check_field("expected_named_tensors_sha256", count > 0, "is empty")?;
    let compare = app.engine()?.with_executor(move |executor| {
        let mut wrong = Vec::new();
        for (kind, checksums) in [
            (ChecksumKind::Bytes, body.expected_named_tensors_sha256),
            (ChecksumKind::Fingerprint, body.expected_fingerprints),
        ] {
            for (name, expected) in checksums {
                match parameter_checksum(executor, &body.target_module, &name, kind)? {
                    Some(found) if found.eq_ignore_ascii_case(&expected) => {}
                    Some(_) => wrong.push(name),
                    None => wrong.push(format!("{name} (unknown)")),
                }
            }
        }
        Ok(wrong)
    });
    let wrong = compare.await?;
    if wrong.is_empty() {
        return success(&format!("all {count} tensors match"));
    }
    Err(invalid!("{} of {count} tensors do not match: {}", wrong.len(), listed(&wrong)).into())
}
