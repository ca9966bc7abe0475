//! The names that a request's `model` may have: the served model's, and one for each loaded adapter.

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use crate::error::listed;
use crate::request::Lora;
use crate::server::body::{PathParam, Reply};
use crate::server::{App, Failure, Shared};

fn loaded_adapters(app: &App) -> Vec<Lora> {
    app.engine.get().map(|engine| engine.status().selectable).unwrap_or_default()
}

fn adapter_id(app: &App, adapter: &Lora) -> String {
    format!("{}:{}", app.served_name(), adapter.name)
}

/// The adapters that `model` chooses: one, as SGLang's `SERVED:NAME` or as vLLM's `NAME`, or none, as
/// `SERVED:`. The served model's own name leaves the choice open, and any other is a 404.
pub fn named_adapters(app: &App, model: Option<&str>) -> Result<Option<Vec<Lora>>, Failure> {
    let names = app.model_names();
    let Some(model) = model.filter(|model| !names.contains(model)) else { return Ok(None) };
    let name = names.iter().find_map(|served| model.strip_prefix(served)?.strip_prefix(':'));
    if name == Some("") {
        return Ok(Some(Vec::new()));
    }
    let adapters = loaded_adapters(app);
    if let Some(adapter) = adapters.iter().find(|adapter| adapter.name == name.unwrap_or(model)) {
        return Ok(Some(vec![adapter.clone()]));
    }
    let mut known = vec![app.served_name().to_owned()];
    known.extend(adapters.iter().map(|adapter| adapter_id(app, adapter)));
    let message = format!("there is no model `{model}`; this server has {}", listed(&known));
    Err(Failure::not_found(message).for_field("model"))
}

fn model_card(app: &App, adapter: Option<&Lora>) -> Value {
    let mut card =
        json!({"id": app.served_name(), "object": "model", "created": 0, "owned_by": "rollflow"});
    if let Some(adapter) = adapter {
        card["id"] = adapter_id(app, adapter).into();
        card["parent"] = app.served_name().into();
        card["adapter"] = adapter.name.as_str().into();
        card["scale"] = adapter.scale.into();
    }
    card
}

/// OpenAI's list of models: the served one, and then its adapters.
#[utoipa::path(get, path = "/v1/models", responses((status = 200, body = Object)))]
pub async fn list(State(app): Shared) -> Json<Value> {
    let adapters = loaded_adapters(&app);
    let all = [None].into_iter().chain(adapters.iter().map(Some));
    let cards: Value = all.map(|adapter| model_card(&app, adapter)).collect();
    Json(json!({"object": "list", "data": cards}))
}

/// One model of that list.
#[utoipa::path(
    get, path = "/v1/models/{name}", params(("name" = String, Path)),
    responses((status = 200, body = Object), (status = 404, body = Failure)),
)]
pub async fn retrieve(State(app): Shared, PathParam(name): PathParam) -> Reply {
    let adapters = named_adapters(&app, Some(&name))?.unwrap_or_default();
    Ok(Json(model_card(&app, adapters.first())))
}
