//! A node other than the first, which runs its ranks and answers only health.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use serde_json::json;

use super::connections::Connections;
use super::{Failure, Server, listen};
use crate::error::Result;
use crate::executor::{Node, WorkerPhase};
use crate::options::EngineOptions;

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Returns when node 0 shuts down, and fails when any rank is lost.
pub async fn serve(server: Server, options: &EngineOptions, on_ready: impl FnOnce()) -> Result<()> {
    let (listener, mut signalled) = listen(server.listener)?;
    let node = Arc::new(Node::start(options)?);
    let connections =
        Connections::new(router(node.clone(), options.parallel.node()), &server.app.options);
    let reach = async |phase| {
        while node.phase()? < phase {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    };
    let life = async {
        reach(WorkerPhase::Serving).await?;
        on_ready();
        reach(WorkerPhase::Stopped).await
    };
    // Node 0 may have had the same signal, and needs these ranks to finish its requests.
    let timeout = Duration::from_secs_f64(server.app.options.drain_timeout);
    let stop = async {
        signalled().await;
        if matches!(node.phase(), Ok(WorkerPhase::Serving)) {
            tokio::time::timeout(timeout, signalled()).await.ok();
        }
    };
    tokio::select! {
        () = connections.accept(listener) => Ok(()),
        () = stop => Ok(()),
        end = life => end,
    }
}

fn router(node: Arc<Node>, number: usize) -> Router {
    let ok = || Json(json!({"status": "ok"}));
    let health = get(async move || match node.phase() {
        Ok(WorkerPhase::Serving) => Ok(ok()),
        _ => Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, "the node's ranks are not serving")),
    });
    let refusal =
        format!("node {number} is headless, and answers only health; node 0 serves the API");
    ["/health", "/health_generate", "/ready"]
        .into_iter()
        .fold(Router::new(), |router, path| router.route(path, health.clone()))
        .route("/liveness", get(async move || ok()))
        .fallback(async move || Failure::not_found(refusal))
}
