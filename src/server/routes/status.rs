//! Health, load, and what is being served. Only `/health_generate` and a GPU's memory wait for the engine.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::Json;
use axum::extract::{RawQuery, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::IntoParams;

use super::images::MAX_PARTIAL_IMAGES;
use crate::engine::{EngineRequest, Hooks, RequestMemory};
use crate::memory;
use crate::pipelines::{ImageInput, Model};
use crate::request::{self, RequestFields};
use crate::samplers::noise::SEED_LIMIT;
use crate::server::body::{Query, Replies, Reply};
use crate::server::{App, Failure, Readiness, Shared, defaults};

/// Under load a probe waits for a batch or two, which on a CPU can take minutes.
const PROBE_DEADLINE: Duration = Duration::from_secs(600);

/// What the Python package checks at connect. It would rise only if a client could no longer work.
const PROTOCOL: u32 = 1;

/// What a public server shows beside its sizes, limits and switches. Any other text may be a path.
const PUBLIC_TEXTS: [&str; 7] = [
    "model_path",
    "served_model_name",
    "architecture",
    "dtype",
    "version",
    "state",
    "sleeping_tags",
];

fn ok() -> Reply {
    Ok(Json(json!({"status": "ok"})))
}

fn unavailable(why: impl Into<String>) -> Failure {
    Failure::new(StatusCode::SERVICE_UNAVAILABLE, why)
}

/// 200 while the process answers at all.
#[utoipa::path(get, path = "/liveness", responses((status = 200, body = Object)))]
pub async fn liveness() -> Reply {
    ok()
}

/// 503 while the model loads, or if the engine has died.
#[utoipa::path(get, path = "/health", responses((status = 200, body = Object), (status = 503, body = Failure)))]
pub async fn health(State(app): Shared) -> Reply {
    app.engine()?;
    ok()
}

/// Like `/health`, and also 503 while paused, asleep or falling asleep, missing weights or shutting down.
#[utoipa::path(get, path = "/ready", responses((status = 200, body = Object), (status = 503, body = Failure)))]
pub async fn ready(State(app): Shared) -> Reply {
    if let Some(why) = app.engine()?.status().why_not_ready {
        return Err(unavailable(why));
    }
    match app.state() {
        Readiness::Ready => ok(),
        Readiness::Paused => Err(unavailable("the engine is paused")),
        Readiness::ShuttingDown => Err(unavailable("the server is shutting down")),
        _ => Err(unavailable("the engine is not ready")),
    }
}

/// Takes one step on the smallest image, or draws one token, unless the engine is paused, asleep or already at work.
#[utoipa::path(get, path = "/health_generate", responses((status = 200, body = Object), (status = 503, body = Failure)))]
pub async fn health_generate(State(app): Shared) -> Reply {
    let engine = app.engine()?;
    let batches = engine.gauges.batches.load(Relaxed);
    let is_resting = || engine.is_paused() || engine.status().why_not_ready.is_some();
    let probe = async {
        let _turn = app.probing.lock().await;
        while engine.load() != (0, 0) {
            if engine.gauges.batches.load(Relaxed) != batches || is_resting() {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let side = engine.model.pipeline().ok().map(|pipeline| pipeline.geometry.size_multiple);
        let fields = match side {
            Some(_) => RequestFields {
                prompts: Some(vec![String::new()]),
                width: side,
                height: side,
                frames: Some(1),
                steps: Some(1),
                cfg_scale: Some(1.0),
                outputs: Some(Vec::new()),
                ..RequestFields::default()
            },
            None => RequestFields {
                input_ids: Some(vec![vec![0]]),
                max_new_tokens: Some(1),
                ..RequestFields::default()
            },
        };
        let generate = async {
            let params = request::check(&engine.model, engine.limits, fields.into())?;
            let request = EngineRequest::new(&params, Hooks::default());
            engine.generate(request, RequestMemory::new(&app.memory), u64::MAX).await
        };
        match generate.await {
            // An engine that needs conditions or an image refuses it, which shows that it is there.
            Err(error) if error.is_runtime_failure() => Err(unavailable(error.to_string())),
            _ => Ok(()),
        }
    };
    if !is_resting() {
        let outcome = tokio::time::timeout(PROBE_DEADLINE, probe).await;
        outcome.map_err(|_| unavailable("the engine makes no progress"))??;
    }
    ok()
}

/// The ranges of a request's fields. The largest seed is text, since JavaScript would round it.
fn limits(app: &App, model: &Model) -> Value {
    let options = &app.options;
    let max_seed = (SEED_LIMIT - 1).to_string();
    let Model::Diffusion(pipeline) = model else {
        return json!({"max_samples": options.max_rows, "max_seed": max_seed});
    };
    let geometry = pipeline.geometry;
    let mut limits = json!({
        "size_multiple": geometry.size_multiple, "max_side": geometry.max_side(), "max_pixels": options.max_pixels,
        "max_steps": options.max_steps, "max_samples": options.max_rows, "max_seed": max_seed,
        "max_prompt_bytes": options.max_prompt_bytes, "max_previews": MAX_PARTIAL_IMAGES,
    });
    if let Some(stride) = geometry.frames_per_latent {
        limits["max_frames"] = geometry.nearest_frames(options.max_frames)[0].into();
        limits["frame_stride"] = stride.into();
    }
    limits
}

/// The model, its defaults and its weight version.
#[utoipa::path(get, path = "/model_info", responses((status = 200, body = Object), (status = 503, body = Failure)))]
pub async fn model_info(State(app): Shared) -> Reply {
    let engine = app.engine()?;
    let mut info = match &engine.model {
        Model::Language(model) => json!({
            "model_type": model.model_type, "tokenizer_path": engine.provenance.model, "is_image_gen": false,
            "context_length": model.context_length, "vocab_size": model.vocab_size, "eos_token_ids": model.eos_token_ids,
        }),
        Model::Diffusion(model) => {
            let task = match model.defaults.image {
                ImageInput::InitImage => "T2I",
                ImageInput::Reference if model.defaults.min_images == 0 => "TI2I",
                ImageInput::Reference | ImageInput::MaskedImage => "I2I",
                ImageInput::Unused => "T2V",
                ImageInput::FirstFrame => "TI2V",
                ImageInput::VideoCondition => "I2V",
            };
            json!({
                "model_type": "diffusion", "task_type": task, "is_image_gen": model.defaults.fps.is_none(), "has_alpha": model.geometry.pixel_channels == 4,
                "defaults": defaults::describe(&app.options, model, &engine.status().active)?, "model_defaults": model.defaults,
            })
        }
    };
    let common = [
        ("limits", limits(&app, &engine.model)),
        ("model_path", json!(engine.provenance.model)),
        ("served_model_name", json!(app.served_name())),
        ("revision", json!(engine.provenance.revision)),
        ("weight_files", json!(engine.provenance.weight_files)),
        ("weight_version", json!(engine.status().version)),
        ("architectures", json!([app.options.architecture])),
        ("is_generation", json!(true)),
        ("engine", json!(engine.provenance.engine)),
    ];
    common.into_iter().for_each(|(name, value)| info[name] = value);
    Ok(Json(info))
}

/// Every resolved option as a flat key, under `config` where each came from, and under `ranks` each
/// process. With `config_format=json`, the sizes are also in vLLM's form.
#[utoipa::path(
    get, path = "/server_info", params(("config_format" = Option<String>, Query)),
    responses((status = 200, body = Object)),
)]
pub async fn server_info(State(app): Shared, RawQuery(query): RawQuery) -> Json<Value> {
    let mut info: Map<_, _> =
        app.config.entries().map(|(name, value, _)| (name.to_owned(), value)).collect();
    let model = app.config.value("model").as_str().unwrap_or_default();
    let more = [
        ("model_path", app.public_name(model).into()),
        ("served_model_name", app.served_name().into()),
        ("image_store_bytes", app.options.image_store_bytes.into()),
        ("video_store_bytes", app.options.video_store_bytes.into()),
        ("state", json!(app.state())),
        ("port", app.options.address.port().into()),
        ("address", app.options.address.to_string().into()),
        ("version", env!("CARGO_PKG_VERSION").into()),
        ("rollflow_protocol", PROTOCOL.into()),
        ("sleeping_tags", json!(app.engine().ok().map(|engine| engine.status().asleep))),
        ("config", app.config.to_json()),
        ("ranks", json!(app.engine.get().map(|engine| &engine.ranks))),
    ];
    info.extend(more.map(|(name, value)| (name.to_owned(), value)));
    if app.options.is_public() {
        info.retain(|name, value| {
            value.is_number() || value.is_boolean() || PUBLIC_TEXTS.contains(&name.as_str())
        });
    }
    if query.unwrap_or_default().split('&').any(|pair| pair == "config_format=json") {
        let sizes = json!({
            "tensor_parallel_size": info["tp_size"], "pipeline_parallel_size": info["pp_size"],
            "data_parallel_size": info["dp_size"], "enable_expert_parallel": info["ep_size"] != 1,
            "world_size": info["num_gpus"], "nnodes": info["nnodes"], "node_rank": info["node_rank"],
        });
        info.insert("vllm_config".to_owned(), json!({"parallel_config": sizes}));
    }
    Json(info.into())
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Sections {
    /// Separated by commas. `memory` or `all` adds memory, for which a GPU ends its batch first.
    include: Option<String>,
}

/// How many requests are running and waiting.
#[utoipa::path(get, path = "/v1/loads", params(Sections), responses(Replies))]
pub async fn loads(State(app): Shared, Query(Sections { include }): Query<Sections>) -> Reply {
    let (running, waiting) = app.engine()?.load();
    let mut load = json!({"dp_rank": 0, "num_running_reqs": running, "num_waiting_reqs": waiting});
    if include.unwrap_or_default().split(',').any(|section| ["memory", "all"].contains(&section)) {
        let gpu = app.engine()?.gpu_memory().await?;
        load["memory"] = json!({
            "resident_bytes": memory::resident(), "available_bytes": memory::available(),
            "reserved_bytes": app.memory.usage().total(),
            "gpu_free_bytes": gpu.as_ref().map(|gpu| gpu.free),
            "gpu_total_bytes": gpu.as_ref().map(|gpu| gpu.total),
        });
    }
    Ok(Json(json!({"loads": [load]})))
}

/// The same for sglang-router, which balances on `num_tokens`; here that counts requests.
#[utoipa::path(get, path = "/get_load", responses((status = 200, body = Vec<Object>), (status = 503, body = Failure)))]
pub async fn get_load(State(app): Shared) -> Reply {
    let (running, waiting) = app.engine()?.load();
    let total = running + waiting;
    let load =
        json!({"dp_rank": 0, "num_reqs": total, "num_waiting_reqs": waiting, "num_tokens": total});
    Ok(Json(json!([load])))
}

/// Prometheus metrics, in OpenMetrics text.
#[utoipa::path(get, path = "/metrics", responses((status = 200, body = String)))]
pub async fn metrics(State(app): Shared) -> Reply<impl IntoResponse> {
    const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    if !app.options.enable_metrics {
        return Err(Failure::not_found("enable_metrics is off"));
    }
    Ok(([(header::CONTENT_TYPE, OPEN_METRICS)], app.metrics.text(&app)))
}
