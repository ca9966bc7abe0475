//! A line in the log for each request.

use std::time::Instant;

use axum::extract::{MatchedPath, Request};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;

use crate::logging::seconds_since;

/// nginx's status for a client that left before its reply.
const CLIENT_LEFT: u16 = 499;

/// Routers, Prometheus and the web UI call these all the time, so they are logged only at the debug level.
const POLLED: [&str; 11] = [
    "/health",
    "/health_generate",
    "/liveness",
    "/ready",
    "/metrics",
    "/v1/loads",
    "/get_load",
    "/server_info",
    "/model_info",
    "/v1/models",
    "/v1/adapters",
];

/// Written on drop, so that a client that disconnects is logged too.
struct Line {
    method: Method,
    /// The route's pattern. A path may hold a client's text, or the id that opens an image.
    route: Option<MatchedPath>,
    status: u16,
    start: Instant,
}

impl Drop for Line {
    fn drop(&mut self) {
        let is_usual = [Method::GET, Method::POST, Method::PUT, Method::DELETE, Method::HEAD];
        let method = if is_usual.contains(&self.method) { self.method.as_str() } else { "other" };
        let route = self.route.as_ref().map_or("other", MatchedPath::as_str);
        let status = self.status;
        let seconds = seconds_since(self.start);
        if POLLED.contains(&route) {
            tracing::debug!(method, route, status, seconds, "request");
        } else {
            tracing::info!(method, route, status, seconds, "request");
        }
    }
}

pub async fn record(request: Request, next: Next) -> Response {
    let mut line = Line {
        method: request.method().clone(),
        route: request.extensions().get().cloned(),
        status: CLIENT_LEFT,
        start: Instant::now(),
    };
    let response = next.run(request).await;
    line.status = response.status().as_u16();
    response
}
