//! Prometheus metrics.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::middleware::Next;
use axum::response::Response;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::{App, Readiness, Shared};

type Labels = Vec<(&'static str, String)>;

pub struct Metrics {
    replies: Family<Labels, Counter>,
    seconds: Family<Labels, Histogram>,
}

impl Metrics {
    pub fn new() -> Self {
        let histogram = || Histogram::new(exponential_buckets(0.001, 4.0, 12));
        Self { replies: Family::default(), seconds: Family::new_with_constructor(histogram) }
    }

    pub fn text(&self, app: &App) -> String {
        let mut registry = Registry::with_prefix("rollflow");
        registry.register("http_replies", "Replies, by route and status", self.replies.clone());
        let seconds = self.seconds.clone();
        registry.register("http_seconds", "Time until a reply began, by route", seconds);
        let mut gauge = |name, help, value| registry.register(name, help, ConstGauge::new(value));
        if let Some(bytes) = crate::memory::resident() {
            gauge("resident_bytes", "The memory that this process holds", bytes as i64);
        }
        let reserved = app.memory.usage().total() as i64;
        gauge("reserved_bytes", "What requests and replies hold of the memory budget", reserved);
        gauge("ready", "1 while /ready answers 200", (app.state() == Readiness::Ready).into());
        if let Some(engine) = app.engine.get() {
            let (running, waiting) = engine.load();
            gauge("running_requests", "Requests being worked on", running as i64);
            gauge("waiting_requests", "Requests accepted but not running", waiting as i64);
            gauge("paused", "1 while the engine is paused", engine.is_paused().into());
            let is_asleep = !engine.status().asleep.is_empty();
            gauge("sleeping", "1 while any tag is asleep", is_asleep.into());
            let [batches, rows] = [&engine.gauges.batches, &engine.gauges.batch_rows]
                .map(|count| ConstCounter::new(count.load(Relaxed)));
            registry.register("batches", "Batches that the model has run", batches);
            let is_llm = engine.model.language().is_ok();
            let name = if is_llm { "computed_tokens" } else { "denoiser_evaluations" };
            registry.register(name, "The rows of those batches", rows);
        }
        let mut text = String::new();
        // Writing to a string cannot fail.
        prometheus_client::encoding::text::encode(&mut text, &registry).ok();
        text
    }
}

/// Labels are route patterns and statuses, never a client's text, so their number is bounded.
pub async fn observe(State(app): Shared, request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().map_or("other", MatchedPath::as_str);
    let mut labels = vec![("route", route.to_owned())];
    let start = Instant::now();
    let response = next.run(request).await;
    app.metrics.seconds.get_or_create(&labels).observe(start.elapsed().as_secs_f64());
    labels.push(("status", response.status().as_u16().to_string()));
    app.metrics.replies.get_or_create(&labels).inc();
    response
}
