//! Adapters from a trainer.

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use serde_json::{Value, json};

use super::native::TensorMessage;
use super::weights::{Reply, accepted};
use crate::checkpoint::Tensors;
use crate::engine::{Accepted, Activation, Change, Edit, Status};
use crate::error::from_json;
use crate::rollout::request::Lora;
use crate::server::body::{PathParam, Upload, reserve_json};
use crate::server::bucket::refuse_pickle;
use crate::server::weight_sync::Version;
use crate::server::{Failure, Scope, Shared};
use crate::weights::AdapterMetadata;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Put {
    peft_config: Value,
    weight_version: Option<Version>,
    activate: Option<bool>,
    abort_all_requests: Option<bool>,
}

fn card(about: &AdapterMetadata, status: &Status) -> Value {
    let mut card = json!(about);
    let scale = status.active.iter().find(|own| own.name == about.name).map(|own| own.scale);
    (card["active"], card["scale"]) = (scale.is_some().into(), scale.into());
    card
}

/// Loads or replaces an adapter. The message's JSON has `peft_config`, and may have
/// `weight_version`, `activate` and `abort_all_requests`.
#[utoipa::path(
    put, path = "/v1/adapters/{name}", params(("name" = String, Path)),
    request_body(content((TensorMessage = "application/x-safetensors"))),
    responses((status = 200, body = Object), (status = "default", body = Failure)),
)]
pub async fn put(scope: Scope, PathParam(name): PathParam, upload: Upload) -> Reply {
    let app = &scope.app;
    app.service()?.stager.check_takes_adapters()?;
    refuse_pickle(&upload.bytes)?;
    let own_name = name.clone();
    let held = scope.clone();
    let read = scope.stage(move |stager| {
        let Upload { bytes, permit: _permit } = upload;
        reserve_json(&held, &bytes)?;
        let (tensors, json) = Tensors::message(bytes.into())?;
        let body: Put = from_json(json)?;
        Ok((stager.trained(&own_name, &tensors, &body.peft_config)?, body))
    });
    let (adapter, body) = read.await?;
    let activation = match body.activate {
        Some(false) => Activation::Unchanged,
        None | Some(true) => Activation::Only(vec![Lora { name, scale: 1.0 }]),
    };
    let (about, edit) =
        (adapter.metadata.clone(), Edit { add: vec![adapter], remove: None, activation });
    let change = Change::Adapters(edit, body.weight_version.map(String::from));
    let status = app.change(change, accepted(body.abort_all_requests)).await?;
    let mut card = card(&about, &status);
    card["weight_version"] = status.version.into();
    Ok(Json(card))
}

/// Unloads an adapter.
#[utoipa::path(
    delete, path = "/v1/adapters/{name}", params(("name" = String, Path)),
    responses((status = 200, body = Object), (status = "default", body = Failure)),
)]
pub async fn delete(State(app): Shared, PathParam(name): PathParam) -> Reply {
    let edit = Edit { remove: Some(name.clone()), ..Edit::default() };
    let status = app.change(Change::Adapters(edit, None), Accepted::Finish).await?;
    Ok(Json(json!({"name": name, "deleted": true, "weight_version": status.version})))
}

/// The adapters that are loaded, with their layers and checksums.
#[utoipa::path(get, path = "/v1/adapters", responses((status = 200, body = Object), (status = "default", body = Failure)))]
pub async fn list(State(app): Shared) -> Reply {
    let status = app.service()?.status();
    let cards: Vec<Value> = status.adapters.iter().map(|about| card(about, &status)).collect();
    Ok(Json(json!({"adapters": cards, "active": status.active, "weight_version": status.version})))
}
