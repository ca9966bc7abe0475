//! The routes, by who may call them. The OpenAPI document is made from the same list.

mod adapters;
mod compat;
mod control;
mod images;
mod models;
mod native;
mod page;
mod sglang;
mod sglang_lora;
mod sleep;
mod status;
mod stream;
mod text;
mod videos;
mod weights;

pub use compat::asks_for_nothing;

use std::sync::Arc;

use axum::http::{StatusCode, Uri};
use axum::middleware::{from_fn, from_fn_with_state, map_response};
use axum::routing::{get, post};
use axum::{Json, Router};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{ComponentsBuilder, InfoBuilder, OpenApiBuilder};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{App, Failure, access_log, failure, guard, metrics, scope};

pub fn router(app: &Arc<App>) -> Router {
    let key = || from_fn_with_state(app.clone(), guard::require_api_key);
    let origin = || from_fn_with_state(app.clone(), guard::require_same_origin);
    let health = OpenApiRouter::new()
        .routes(routes!(status::health))
        .routes(routes!(status::health_generate))
        .routes(routes!(status::liveness))
        .routes(routes!(status::ready));
    let with_success = OpenApiRouter::new()
        .routes(routes!(weights::from_tensor))
        .routes(routes!(weights::from_disk))
        .routes(routes!(weights::begin))
        .routes(routes!(weights::end))
        .routes(routes!(weights::abort))
        .route("/weight_sync_event", post(weights::event))
        .routes(routes!(weights::set_version))
        .routes(routes!(weights::checksums))
        .routes(routes!(weights::checker))
        .routes(routes!(sleep::release))
        .routes(routes!(sleep::resume))
        .routes(routes!(sglang_lora::load))
        .routes(routes!(sglang_lora::load_from_tensors))
        .routes(routes!(sglang_lora::unload))
        .route_layer(map_response(failure::with_success_field));
    let control = OpenApiRouter::new()
        .routes(routes!(control::abort_request))
        .routes(routes!(control::pause_generation))
        .routes(routes!(control::continue_generation))
        .routes(routes!(control::flush_cache))
        .routes(routes!(adapters::put, adapters::delete))
        .routes(routes!(adapters::list))
        .routes(routes!(sglang_lora::set))
        .routes(routes!(sglang_lora::merge))
        .routes(routes!(sglang_lora::unmerge))
        .routes(routes!(sglang_lora::list))
        .routes(routes!(sleep::sleep))
        .routes(routes!(sleep::wake_up))
        .merge(with_success)
        .route_layer(from_fn_with_state(app.clone(), guard::require_control_access));
    let keyed = OpenApiRouter::new()
        .routes(routes!(native::rollouts))
        .routes(routes!(native::replays))
        .routes(routes!(native::encode))
        .routes(routes!(native::decode))
        .routes(routes!(images::generations))
        .routes(routes!(images::edits))
        .routes(routes!(videos::create, videos::list))
        .routes(routes!(videos::poll, videos::delete))
        .routes(routes!(sglang::generate))
        .routes(routes!(text::generate::generate))
        .routes(routes!(text::openai::completions))
        .routes(routes!(text::openai::chat))
        .routes(routes!(text::masks::masks))
        .routes(routes!(text::tokens::tokenize))
        .routes(routes!(text::tokens::detokenize))
        .route("/v1/tokenize", post(text::tokens::tokenize))
        .route("/v1/detokenize", post(text::tokens::detokenize))
        .routes(routes!(models::list))
        .routes(routes!(models::retrieve))
        .routes(routes!(status::model_info))
        .routes(routes!(status::server_info))
        .routes(routes!(status::loads))
        .routes(routes!(status::get_load))
        .routes(routes!(status::metrics))
        .routes(routes!(sleep::is_sleeping))
        .routes(routes!(weights::get_version))
        .route("/get_model_info", get(status::model_info))
        .route("/get_server_info", get(status::server_info))
        .merge(control)
        .route_layer(key());
    // Any page may show an image or a video whose URL it has been given.
    let media = OpenApiRouter::new()
        .routes(routes!(images::content))
        .routes(routes!(videos::content))
        .route_layer(key());

    let info = InfoBuilder::new().title("rollflow").version(env!("CARGO_PKG_VERSION"));
    let bearer = ComponentsBuilder::new()
        .security_scheme("api_key", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    let security =
        app.options.api_key.as_ref().map(|_| [SecurityRequirement::new("api_key", [""; 0])]);
    let document = OpenApiBuilder::new().info(info).components(Some(bearer.build()));
    let (router, document) = OpenApiRouter::with_openapi(document.security(security).build())
        .merge(health.merge(keyed).route_layer(origin()))
        .merge(media)
        .split_for_parts();
    let refuse =
        |status, why: &str, uri: Uri| Failure::new(status, format!("{} {why}", uri.path()));
    let openapi = get(async || Json(document)).route_layer(key()).route_layer(origin());
    router
        .merge(page::router())
        .route("/openapi.json", openapi)
        .fallback(async move |uri| refuse(StatusCode::NOT_FOUND, "is not a route", uri))
        .method_not_allowed_fallback(async move |uri| {
            refuse(StatusCode::METHOD_NOT_ALLOWED, "does not take that method", uri)
        })
        .layer(from_fn_with_state(app.clone(), scope::account_for))
        .layer(from_fn_with_state(app.clone(), metrics::observe))
        .layer(from_fn(access_log::record))
        .with_state(app.clone())
}
