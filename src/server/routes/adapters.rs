//! `/v1/adapters`: adapters that a trainer sends as tensors.

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use serde_json::{Value, json};

use super::native::TensorMessage;
use super::weights::in_flight;
use crate::checkpoint::Tensors;
use crate::engine::{Activation, AdapterEdit, Change, EngineStatus, InFlight};
use crate::error::from_json;
use crate::request::Lora;
use crate::server::body::{PathParam, Replies, Reply, Upload, reserve_json};
use crate::server::bucket::refuse_pickle;
use crate::server::weight_sync::Version;
use crate::server::{Scope, Shared};
use crate::weights::AdapterMetadata;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PutFields {
    peft_config: Value,
    weight_version: Option<Version>,
    activate: Option<bool>,
    abort_all_requests: Option<bool>,
}

fn describe(adapter: &AdapterMetadata, status: &EngineStatus) -> Value {
    let mut info = json!(adapter);
    let scale = status.active.iter().find(|lora| lora.name == adapter.name).map(|lora| lora.scale);
    info["active"] = scale.is_some().into();
    info["scale"] = scale.into();
    info
}

/// Loads or replaces an adapter. The message's JSON has `peft_config`, and may have
/// `weight_version`, `activate` and `abort_all_requests`.
#[utoipa::path(
    put, path = "/v1/adapters/{name}", params(("name" = String, Path)),
    request_body(content((TensorMessage = "application/x-safetensors"))),
    responses(Replies),
)]
pub async fn put(scope: Scope, PathParam(name): PathParam, upload: Upload) -> Reply {
    let app = &scope.app;
    app.engine()?.updater.check_takes_adapters()?;
    refuse_pickle(&upload.bytes)?;
    let adapter_name = name.clone();
    let held_scope = scope.clone();
    let read = scope.stage(move |updater| {
        let Upload { bytes, permit: _permit } = upload;
        reserve_json(&held_scope, &bytes)?;
        let (tensors, json) = Tensors::message(bytes.into())?;
        let body: PutFields = from_json(json)?;
        Ok((updater.stage_adapter(&adapter_name, &tensors, &body.peft_config)?, body))
    });
    let (adapter, body) = read.await?;
    let activation = match body.activate {
        Some(false) => Activation::Unchanged,
        None | Some(true) => Activation::Only(vec![Lora { name, scale: 1.0 }]),
    };
    let metadata = adapter.metadata.clone();
    let edit = AdapterEdit { add: vec![adapter], remove: None, activation };
    let change = Change::Adapters(edit, body.weight_version.map(String::from));
    let status = app.change(change, in_flight(body.abort_all_requests)).await?;
    let mut info = describe(&metadata, &status);
    info["weight_version"] = status.version.into();
    Ok(Json(info))
}

/// Unloads an adapter.
#[utoipa::path(delete, path = "/v1/adapters/{name}", params(("name" = String, Path)), responses(Replies))]
pub async fn delete(State(app): Shared, PathParam(name): PathParam) -> Reply {
    let edit = AdapterEdit::removing(&name);
    let status = app.change(Change::Adapters(edit, None), InFlight::Finish).await?;
    Ok(Json(json!({"name": name, "deleted": true, "weight_version": status.version})))
}

/// The adapters that are loaded, with their layers and checksums.
#[utoipa::path(get, path = "/v1/adapters", responses(Replies))]
pub async fn list(State(app): Shared) -> Reply {
    let status = app.engine()?.status();
    let adapters: Value =
        status.adapters.iter().map(|adapter| describe(adapter, &status)).collect();
    let EngineStatus { active, version, .. } = status;
    Ok(Json(json!({"adapters": adapters, "active": active, "weight_version": version})))
}
