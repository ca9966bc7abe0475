//! SGLang's routes for adapters that are files or hub ids.

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::engine::{Activation, AdapterEdit, Change, EngineStatus, InFlight};
use crate::lora::TargetExpert;
use crate::progress::SILENT;
use crate::request::Lora;
use crate::server::body::{JsonBody, Replies, Reply, Upload};
use crate::server::bucket::pickle_refusal;
use crate::server::{App, Failure, Scope, Shared, check_field};
use crate::weights::Adapter;

const UNMERGED: &str = "adapters are never merged into the base weights";

/// One value for all adapters, or one for each.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "one value, or a list of them")]
pub enum OneOrMany<T> {
    Listed(Vec<Option<T>>),
    Same(T),
}

fn per_adapter<T: Clone>(
    given: Option<OneOrMany<T>>,
    field: &str,
    count: usize,
) -> Result<Vec<Option<T>>, Failure> {
    match given {
        Some(OneOrMany::Listed(values)) if values.len() == count => Ok(values),
        Some(OneOrMany::Listed(_)) => {
            Err(Failure::of_field(field, "must be as long as lora_nickname"))
        }
        Some(OneOrMany::Same(value)) => Ok(vec![Some(value); count]),
        None => Ok(vec![None; count]),
    }
}

/// As in SGLang, a file that names no expert goes to all of them.
fn experts(target: Option<&str>) -> Result<TargetExpert, Failure> {
    TargetExpert::named(target.unwrap_or("all"))
        .ok_or_else(|| Failure::of_field("target", "must be all, transformer or transformer_2"))
}

/// An adapter is active on all of its layers or on none.
fn check_whole(app: &App, target: Option<&str>) -> Result<(), Failure> {
    let has_one_expert = app.pipeline().is_ok_and(|pipeline| pipeline.experts.len() == 1);
    match experts(target)? {
        TargetExpert::All => Ok(()),
        TargetExpert::AsNamed if has_one_expert => Ok(()),
        _ => Err(Failure::of_field("target", "must be all; choose adapters with /v1/set_lora")),
    }
}

async fn commit(app: &App, edit: AdapterEdit) -> Result<EngineStatus, Failure> {
    app.engine()?.updater.check_takes_adapters()?;
    Ok(app.change(Change::Adapters(edit, None), InFlight::Finish).await?)
}

async fn activate(app: &App, add: Vec<Adapter>, activation: Activation) -> Reply {
    let status = commit(app, AdapterEdit { add, remove: None, activation }).await?;
    let names: Vec<&str> = status.active.iter().map(|lora| lora.name.as_str()).collect();
    let message = format!("{UNMERGED}; those now applied beside them are [{}]", names.join(", "));
    let mut reply = json!({"status": "ok", "message": message, "merged": false});
    reply["weight_version"] = status.version.into();
    Ok(Json(reply))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SetLora {
    lora_nickname: OneOrMany<String>,
    /// A file, a folder or a hub id. It may be left out for one that is loaded.
    lora_path: Option<OneOrMany<String>>,
    target: Option<OneOrMany<String>>,
    strength: Option<OneOrMany<f64>>,
    /// In place of the alphas that the file has.
    lora_alpha: Option<OneOrMany<f64>>,
    merge_mode: Option<String>,
}

/// Loads adapters, and makes them the active ones.
#[utoipa::path(post, path = "/v1/set_lora", request_body = SetLora, responses(Replies))]
pub async fn set(State(app): Shared, scope: Scope, JsonBody(body): JsonBody<SetLora>) -> Reply {
    let is_unmerged = matches!(body.merge_mode.as_deref(), None | Some("auto" | "dynamic"));
    check_field("merge_mode", is_unmerged, format!("must be auto or dynamic: {UNMERGED}"))?;
    let names = match body.lora_nickname {
        OneOrMany::Same(name) => vec![name],
        OneOrMany::Listed(names) => names.into_iter().collect::<Option<_>>().unwrap_or_default(),
    };
    let max_loras = app.config.engine_options()?.max_loaded_loras;
    let count = names.len();
    let why = format!("must be 1 to {max_loras} names");
    check_field("lora_nickname", (1..=max_loras).contains(&count), why)?;
    let named = per_adapter(body.target, "target", count)?;
    let targets = named.iter().map(|target| experts(target.as_deref()));
    let targets = targets.collect::<Result<Vec<_>, _>>()?;
    let scales = names.iter().cloned().zip(per_adapter(body.strength, "strength", count)?);
    let active = scales.map(|(name, scale)| Lora { name, scale: scale.unwrap_or(1.0) }).collect();
    let paths = per_adapter(body.lora_path, "lora_path", count)?;
    let alphas = per_adapter(body.lora_alpha, "lora_alpha", count)?;
    let has_paths =
        paths.iter().zip(&alphas).all(|(path, alpha)| path.is_some() || alpha.is_none());
    check_field("lora_alpha", has_paths, "needs lora_path")?;
    for (_, target) in paths.iter().zip(&named).filter(|(path, _)| path.is_none()) {
        let is_whole = check_whole(&app, target.as_deref()).is_ok();
        check_field("target", is_whole, "needs lora_path; a loaded adapter stays where it is")?;
    }
    let add = scope.stage(move |updater| {
        let wanted = names.iter().zip(paths).zip(targets.into_iter().zip(alphas));
        wanted
            .filter_map(|((name, path), (experts, alpha))| {
                Some(updater.stage_adapter_file(name, &path?, experts, alpha, SILENT))
            })
            .collect()
    });
    activate(&app, add.await?, Activation::Only(active)).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Merge {
    target: Option<String>,
    strength: Option<f64>,
}

/// Merges nothing, and applies the last active adapters again.
#[utoipa::path(post, path = "/v1/merge_lora_weights", request_body = Merge, responses(Replies))]
pub async fn merge(State(app): Shared, JsonBody(body): JsonBody<Merge>) -> Reply {
    check_whole(&app, body.target.as_deref())?;
    activate(&app, Vec::new(), Activation::Again(body.strength)).await
}

/// Goes back to the base model. The adapters stay loaded.
#[utoipa::path(post, path = "/v1/unmerge_lora_weights", request_body = Merge, responses(Replies))]
pub async fn unmerge(State(app): Shared, JsonBody(body): JsonBody<Merge>) -> Reply {
    check_whole(&app, body.target.as_deref())?;
    activate(&app, Vec::new(), Activation::Only(Vec::new())).await
}

/// The adapters that are loaded, and by component those that are active.
#[utoipa::path(get, path = "/v1/list_loras", responses(Replies))]
pub async fn list(State(app): Shared) -> Reply {
    let status = app.engine()?.status();
    let mut active = Map::new();
    for Lora { name, scale } in &status.active {
        for adapter in status.adapters.iter().filter(|adapter| adapter.name == *name) {
            let entry =
                json!({"nickname": name, "path": adapter.path, "merged": false, "strength": scale});
            for &component in &adapter.components {
                if let Value::Array(entries) = active.entry(component).or_insert(json!([])) {
                    entries.push(entry.clone());
                }
            }
        }
    }
    let adapters = status.adapters.iter();
    let loaded = adapters.map(|adapter| json!({"nickname": adapter.name, "path": adapter.path}));
    Ok(Json(json!({"loaded_adapters": loaded.collect::<Value>(), "active": active})))
}

fn loaded(status: EngineStatus) -> Json<Value> {
    let paths = status.adapters.iter().map(|adapter| (adapter.name.clone(), adapter.path.clone()));
    Json(json!({"success": true, "error_message": "", "loaded_adapters": paths.collect::<Value>()}))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Load {
    lora_name: String,
    lora_path: String,
    /// No adapter is ever evicted.
    #[serde(rename = "pinned")]
    _pinned: Option<bool>,
}

/// Loads an adapter for requests to name, and leaves the active ones as they are.
#[utoipa::path(post, path = "/load_lora_adapter", request_body = Load, responses(Replies))]
pub async fn load(State(app): Shared, scope: Scope, JsonBody(body): JsonBody<Load>) -> Reply {
    let Load { lora_name, lora_path, .. } = body;
    let read = scope.stage(move |updater| {
        updater.stage_adapter_file(&lora_name, &lora_path, TargetExpert::AsNamed, None, SILENT)
    });
    commit(&app, AdapterEdit { add: vec![read.await?], ..AdapterEdit::default() }).await.map(loaded)
}

/// Always refused, as its tensors are pickled.
#[utoipa::path(post, path = "/load_lora_adapter_from_tensors", responses((status = "default", body = Failure)))]
pub async fn load_from_tensors(_: Upload) -> Failure {
    pickle_refusal().within("use PUT /v1/adapters/NAME").into()
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Unload {
    lora_name: String,
}

/// Unloads an adapter.
#[utoipa::path(post, path = "/unload_lora_adapter", request_body = Unload, responses(Replies))]
pub async fn unload(State(app): Shared, JsonBody(body): JsonBody<Unload>) -> Reply {
    commit(&app, AdapterEdit::removing(&body.lora_name)).await.map(loaded)
}
