//! The HTTP server. Its routes translate to and from engine requests, and do nothing else.

mod access_log;
mod app;
mod body;
mod bucket;
mod connections;
mod defaults;
mod failure;
mod form;
mod guard;
mod headless;
mod metrics;
mod pace;
mod routes;
mod scope;
mod unread;
mod video_store;
mod weight_sync;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use crate::config::Config;
use crate::error::{Error, Result, failed, require};
use crate::progress::Progress;
use app::{App, Readiness, Shared};
use connections::Connections;
use failure::{Failure, check_field};
use scope::Scope;

/// After the drain's deadline, how long aborted requests get to be told so.
const ABORT_GRACE: Duration = Duration::from_secs(2);

/// How long the engine then gets to stop its batch and free its memory.
const TEARDOWN: Duration = Duration::from_secs(10);

/// For parsing and encoding.
const WORKER_THREADS: usize = 32;

/// A server that has its port, but has not loaded its model.
pub struct Server {
    listener: std::net::TcpListener,
    app: Arc<App>,
}

impl Server {
    /// Takes the port, so that one in use is found before a long download. For the whole process,
    /// it raises the limit on open files and ignores `SIGXFSZ`.
    pub fn bind(config: Config) -> Result<Self> {
        require!(
            !config.is_placeholder(),
            "a placeholder model cannot be served; `rollflow config` tries options with one"
        );
        let mut options = config.server_options()?;
        connections::raise_open_file_limit();
        // SAFETY: ignoring a signal is always sound. A file past its size limit is then only an error.
        unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
        let refused = |error| failed!("cannot listen on {}: {error}", options.address);
        let listener = std::net::TcpListener::bind(options.address).map_err(refused)?;
        options.address =
            listener.set_nonblocking(true).and(listener.local_addr()).map_err(refused)?;
        Ok(Self { listener, app: Arc::new(App::new(config, options)) })
    }

    pub fn address(&self) -> SocketAddr {
        self.app.options.address
    }

    /// Loads the model and serves until SIGTERM or SIGINT, then lets accepted requests finish.
    pub fn run(self) -> Result<()> {
        self.run_reporting(|_| {}, || {})
    }

    pub(crate) fn run_reporting(
        self,
        report: impl Fn(Progress) + Send + Sync + 'static,
        on_ready: impl FnOnce(),
    ) -> Result<()> {
        let options = self.app.config.engine_options()?;
        if options.parallel.node() > 0 {
            return runtime()?.block_on(headless::serve(self, &options, on_ready));
        }
        let (loaded, loading) = oneshot::channel();
        let app = self.app.clone();
        // Detached, so that a signal need not wait for a download.
        let loader = std::thread::Builder::new().spawn(move || loaded.send(app.load(&report)).ok());
        loader.map_err(Error::no_threads)?;
        let runtime = runtime()?;
        let app = self.app.clone();
        let result = runtime.block_on(self.serve(loading, on_ready));
        app.engine.get().inspect(|engine| engine.stop(TEARDOWN));
        runtime.shutdown_background();
        result
    }

    async fn serve(
        self,
        loading: oneshot::Receiver<Result<()>>,
        on_ready: impl FnOnce(),
    ) -> Result<()> {
        let app = self.app;
        let (listener, mut signalled) = listen(self.listener)?;
        let connections = Connections::new(routes::router(&app), &app.options);
        let load = async {
            loading.await.map_err(|_| failed!("loading the model panicked"))??;
            on_ready();
            if let Some(engine) = app.engine.get() {
                let error = engine.health.lost().await;
                tracing::error!("{error}");
            }
            std::future::pending::<Result<()>>().await
        };
        tokio::select! {
            () = connections.accept(listener) => {}
            failure = load => return failure,
            () = signalled() => {}
        }

        tracing::info!("shutting down");
        app.is_draining.store(true, Ordering::Relaxed);
        // A pause can no longer be lifted, so its requests are not waited for.
        let close = async |gives_up: bool| {
            let engine = app.engine.get().filter(|engine| gives_up || engine.is_paused());
            let abort = async {
                if let Some(engine) = engine {
                    engine.abort(None, "the server shut down").await;
                }
                std::future::pending().await
            };
            tokio::select! {
                biased;
                () = abort => {}
                () = connections.close() => {}
            }
        };
        tokio::select! {
            () = close(false) => return Ok(()),
            () = tokio::time::sleep(Duration::from_secs_f64(app.options.drain_timeout)) => {}
            () = signalled() => {}
        }
        tokio::time::timeout(ABORT_GRACE, close(true)).await.ok();
        Ok(())
    }
}

/// The engine's threads have the cores; these only move bytes.
fn runtime() -> Result<tokio::runtime::Runtime> {
    let built = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .max_blocking_threads(WORKER_THREADS)
        .enable_all()
        .build();
    built.map_err(Error::no_threads)
}

/// The port, and a wait for the next SIGTERM or SIGINT.
fn listen(listener: std::net::TcpListener) -> Result<(tokio::net::TcpListener, impl AsyncFnMut())> {
    let broken = |error| failed!("cannot serve: {error}");
    let mut terminate = signal(SignalKind::terminate()).map_err(broken)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(broken)?;
    let signalled =
        async move || tokio::select! { _ = terminate.recv() => {} _ = interrupt.recv() => {} };
    Ok((tokio::net::TcpListener::from_std(listener).map_err(broken)?, signalled))
}

#[cfg(test)]
mod tests {
    use axum::body::Body;
    use axum::http::Request;
    use tower_service::Service as _;

    use super::*;
    use crate::config::Resolver;
    use crate::error::ErrorKind;
    use crate::progress::SILENT;

    #[tokio::test]
    async fn health_fails_while_the_model_loads_and_once_the_engine_has_died() {
        let mut resolver = Resolver::new();
        resolver.set("port", "0").and(resolver.set("device", "cpu")).unwrap();
        let app = Server::bind(resolver.resolve().unwrap()).unwrap().app;
        let health = async || {
            let request = Request::get("/health").body(Body::empty()).unwrap();
            routes::router(&app).call(request).await.unwrap().status().as_u16()
        };
        assert_eq!(health().await, 503);
        app.load(SILENT).unwrap();
        assert_eq!(health().await, 200);

        let fault = |_: &_| -> Result<()> { panic!("outside any request") };
        let death = app.engine().unwrap().with_executor(fault).await;
        assert_eq!(death.unwrap_err().kind(), ErrorKind::Unavailable);
        let failing = async {
            while health().await != 503 {
                tokio::task::yield_now().await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), failing).await.unwrap();
    }
}
