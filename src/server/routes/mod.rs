//! The routes, by who may call them. The OpenAPI document is made from the same list.

mod borrowed;
mod control;
mod images;
mod native;
mod sglang;
mod status;

use std::sync::Arc;

use axum::http::{StatusCode, Uri};
use axum::middleware::from_fn_with_state;
use axum::routing::get;
use axum::{Json, Router};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{ComponentsBuilder, InfoBuilder, OpenApiBuilder};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{App, Failure, guard, metrics};

pub fn router(app: &Arc<App>) -> Router {
    let key = || from_fn_with_state(app.clone(), guard::authorised);
    let origin = || from_fn_with_state(app.clone(), guard::same_origin);
    let health = OpenApiRouter::new()
        .routes(routes!(status::health))
        .routes(routes!(status::health_generate))
        .routes(routes!(status::liveness))
        .routes(routes!(status::ready));
    let control = OpenApiRouter::new()
        .routes(routes!(control::abort_request))
        .routes(routes!(control::pause_generation))
        .routes(routes!(control::continue_generation))
        .routes(routes!(control::flush_cache))
        .route_layer(from_fn_with_state(app.clone(), guard::trusted));
    let keyed = OpenApiRouter::new()
        .routes(routes!(native::rollouts))
        .routes(routes!(native::replays))
        .routes(routes!(images::generations))
        .routes(routes!(sglang::generate))
        .routes(routes!(status::models))
        .routes(routes!(status::model))
        .routes(routes!(status::model_info))
        .routes(routes!(status::server_info))
        .routes(routes!(status::loads))
        .routes(routes!(status::get_load))
        .routes(routes!(status::metrics))
        .route("/get_model_info", get(status::model_info))
        .route("/get_server_info", get(status::server_info))
        .merge(control)
        .route_layer(key());
    // Any page may show a picture whose URL it has been given.
    let pictures = OpenApiRouter::new().routes(routes!(images::content)).route_layer(key());

    let info = InfoBuilder::new().title("rollflow").version(env!("CARGO_PKG_VERSION"));
    let bearer = ComponentsBuilder::new()
        .security_scheme("api_key", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    let security =
        app.options.api_key.as_ref().map(|_| [SecurityRequirement::new("api_key", [""; 0])]);
    let document = OpenApiBuilder::new()
        .info(info)
        .components(Some(bearer.build()))
        .security(security)
        .build();
    let (router, document) = OpenApiRouter::with_openapi(document)
        .merge(health.merge(keyed).route_layer(origin()))
        .merge(pictures)
        .split_for_parts();
    let refuse =
        |status, why: &str, uri: Uri| Failure::new(status, format!("{} {why}", uri.path()));
    router
        .route(
            "/openapi.json",
            get(async || Json(document)).route_layer(key()).route_layer(origin()),
        )
        .fallback(async move |uri| refuse(StatusCode::NOT_FOUND, "is not a route", uri))
        .method_not_allowed_fallback(async move |uri| {
            refuse(StatusCode::METHOD_NOT_ALLOWED, "does not take that method", uri)
        })
        .layer(from_fn_with_state(app.clone(), metrics::observe))
        .with_state(app.clone())
}
