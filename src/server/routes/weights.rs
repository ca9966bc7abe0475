//! Updates of full weights, their version and their checksums.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::{Request, State};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::native::TensorMessage;
use crate::engine::{Change, Status};
use crate::error::{failed, invalid, listed};
use crate::server::body::{self, JsonBody};
use crate::server::bucket::{Bucket, BucketFields};
use crate::server::commit::{Version, accepted};
use crate::server::weight_sync::{Ticket, Update};
use crate::server::{App, Failure, Scope, Shared};
use crate::weights::ChecksumKind;

type Reply = Result<Json<Value>, Failure>;

fn done(message: &str) -> Reply {
    Ok(Json(json!({"success": true, "message": message})))
}

fn committed(what: &str, status: &Status) -> Reply {
    Ok(Json(json!({
        "success": true, "message": format!("committed {what}"), "weight_version": status.version,
        "missing": status.obstacle.as_ref().filter(|_| status.asleep.is_empty()),
    })))
}

fn summary(app: &App, update: &Update) -> Result<String, Failure> {
    let (staged, catalog) = (&update.staged, &app.service()?.stager.catalog);
    let unused = (staged.unused > 0)
        .then(|| format!("; {} more are of parts that are never run", staged.unused));
    Ok(format!(
        "{} tensors of [{}]{}",
        staged.count(),
        staged.components(catalog).join(", "),
        unused.unwrap_or_default()
    ))
}

async fn commit(app: &App, update: Update) -> Reply {
    let what = summary(app, &update)?;
    if update.staged.count() == 0 {
        return Err(invalid!("the update has no tensors that the model uses").into());
    }
    committed(
        &what,
        &app.change(Change::Weights(update.staged, update.version), accepted(update.aborts))
            .await?,
    )
}

fn admit(app: &App) -> crate::Result<Option<Ticket>> {
    app.service()?.stager.check_takes_weights()?;
    app.weight_sync.admit()
}

async fn deliver(app: &App, ticket: Option<Ticket>, update: Update) -> Reply {
    let Some(ticket) = ticket else { return commit(app, update).await };
    let what = summary(app, &update)?;
    ticket.deliver(update)?;
    done(&format!("staged {what}"))
}

/// Replaces the weights in a tensor message, or in a bucket that a manifest describes.
#[utoipa::path(
    post, path = "/update_weights_from_tensor",
    request_body(content((BucketFields = "application/json"), (TensorMessage = "application/x-safetensors"))),
    responses((status = 200, body = Object), (status = "default", body = Failure)),
)]
pub async fn from_tensor(State(app): Shared, scope: Scope, request: Request) -> Reply {
    // Before the body, so that one that breaks off fails its transaction. The body is read even
    // so, as a client that is still sending would not hear a refusal.
    let ticket = admit(&app);
    let upload = body::read(request, body::BodyKind::JsonOrTensors).await?;
    let (ticket, _permit) = (ticket?, upload.permit);
    let bucket = scope
        .compute(0.0, move |scope| {
            body::reserve_json(scope, &upload.bytes).and_then(|()| Bucket::parse(upload.bytes))
        })
        .await?;
    let mut update = bucket.stage(&scope).await?;
    let placements = std::mem::take(&mut update.staged.placements);
    let mut reply = deliver(&app, ticket, update).await?;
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
    /// Caches are always cleared.
    #[serde(rename = "flush_cache")]
    _flush_cache: Option<bool>,
    load_format: Option<String>,
}

/// Replaces whole components with a checkpoint's.
#[utoipa::path(
    post, path = "/update_weights_from_disk", request_body = FromDisk,
    responses((status = 200, body = Object), (status = "default", body = Failure)),
)]
pub async fn from_disk(
    State(app): Shared,
    scope: Scope,
    body: Result<JsonBody<FromDisk>, Failure>,
) -> Reply {
    let (ticket, JsonBody(body)) = (admit(&app)?, body?);
    if body.load_format.is_some_and(|format| !["auto", "safetensors"].contains(&format.as_str())) {
        return Err(Failure::of_field("load_format", "must be auto or safetensors"));
    }
    let staged = scope
        .stage(move |stager| stager.checkpoint(&body.model_path, body.target_modules.as_deref()))
        .await?;
    let (version, aborts) =
        (body.weight_version.map(String::from), body.abort_all_requests == Some(true));
    deliver(&app, ticket, Update { staged, version, aborts }).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Boundary {
    weight_version: Option<Version>,
    abort_all_requests: Option<bool>,
    #[serde(rename = "flush_cache")]
    _flush_cache: Option<bool>,
    /// SGLang's choice between a model and its draft.
    #[serde(rename = "selector")]
    _selector: Option<String>,
}

impl From<Boundary> for Update {
    fn from(body: Boundary) -> Self {
        let (version, aborts) =
            (body.weight_version.map(String::from), body.abort_all_requests == Some(true));
        Self { version, aborts, ..Self::default() }
    }
}

/// Holds back the updates that follow until `/end_weight_update`.
#[utoipa::path(
    post, path = "/begin_weight_update", request_body = Boundary,
    responses((status = 200, body = Object), (status = "default", body = Failure)),
)]
pub async fn begin(State(app): Shared, JsonBody(body): JsonBody<Boundary>) -> Reply {
    app.service()?.stager.check_takes_weights()?;
    app.weight_sync.begin(body.into())?;
    done("the update is open")
}

/// Commits them together. If that fails, they stay staged and it can be called again.
#[utoipa::path(
    post, path = "/end_weight_update", request_body = Boundary,
    responses((status = 200, body = Object), (status = "default", body = Failure)),
)]
pub async fn end(State(app): Shared, JsonBody(body): JsonBody<Boundary>) -> Reply {
    app.service()?.stager.check_takes_weights()?;
    let (mut update, ending) = app.weight_sync.end()?;
    update.extend(body.into());
    // A task of its own, so that the transaction closes even if the caller hangs up.
    let ended = tokio::spawn(async move {
        let is_empty = update.staged.count() == 0;
        let reply = commit(&app, update).await;
        if reply.is_ok() || is_empty {
            ending.close();
        }
        reply
    });
    ended.await.map_err(|_| failed!("a fault in rollflow: a panic"))?
}

/// Drops them.
#[utoipa::path(post, path = "/abort_weight_update", responses((status = 200, body = Object), (status = "default", body = Failure)))]
pub async fn abort(State(app): Shared, _: JsonBody<Value>) -> Reply {
    app.weight_sync.abort()?;
    done("no update is open")
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewVersion {
    new_version: Version,
    /// True unless it is given, as in SGLang.
    abort_all_requests: Option<bool>,
}

/// Renames the current weights.
#[utoipa::path(
    post, path = "/update_weight_version", request_body = NewVersion,
    responses((status = 200, body = Object), (status = "default", body = Failure)),
)]
pub async fn set_version(State(app): Shared, JsonBody(body): JsonBody<NewVersion>) -> Reply {
    let accepted = accepted(body.abort_all_requests != Some(false));
    let version = app.change(Change::Version(body.new_version.into()), accepted).await?.version;
    Ok(Json(json!({"success": true, "message": "the version is set", "new_version": version})))
}

/// The version of the last commit.
#[utoipa::path(get, path = "/get_weight_version", responses((status = 200, body = Object), (status = 503, body = Failure)))]
pub async fn get_version(State(app): Shared) -> Reply {
    Ok(Json(json!({"weight_version": app.service()?.status().version})))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Checksums {
    module_names: Option<Vec<String>>,
}

/// For each component, SHA-256 of its tensors' names and bytes, in the order of the names.
#[utoipa::path(
    post, path = "/get_weights_checksum", request_body = Checksums,
    responses((status = 200, body = Object), (status = "default", body = Failure)),
)]
pub async fn checksums(State(app): Shared, JsonBody(body): JsonBody<Checksums>) -> Reply {
    let sums = app
        .service()?
        .control(move |queue| queue.engine().component_checksums(body.module_names.as_deref()));
    Ok(Json(sums.await??.into_iter().collect()))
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
#[utoipa::path(
    post, path = "/update_weights_from_tensor_checker", request_body = Checker,
    responses((status = 200, body = Object), (status = "default", body = Failure)),
)]
pub async fn checker(State(app): Shared, JsonBody(body): JsonBody<Checker>) -> Reply {
    let count = body.expected_named_tensors_sha256.len() + body.expected_fingerprints.len();
    if count == 0 {
        return Err(Failure::of_field("expected_named_tensors_sha256", "is empty"));
    }
    let compare = app.service()?.control(move |queue| -> crate::Result<_> {
        let mut wrong = Vec::new();
        for (kind, checksums) in [
            (ChecksumKind::Bytes, body.expected_named_tensors_sha256),
            (ChecksumKind::Fingerprint, body.expected_fingerprints),
        ] {
            for (name, expected) in checksums {
                match queue.engine().tensor_checksum(&body.target_module, &name, kind)? {
                    Some(found) if found.eq_ignore_ascii_case(&expected) => {}
                    Some(_) => wrong.push(name),
                    None => wrong.push(format!("{name} (unknown)")),
                }
            }
        }
        Ok(wrong)
    });
    match compare.await??.as_slice() {
        [] => done(&format!("all {count} tensors match")),
        wrong => {
            Err(invalid!("{} of {count} tensors do not match: {}", wrong.len(), listed(wrong))
                .into())
        }
    }
}
