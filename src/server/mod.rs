//! The HTTP server. Its routes translate to and from engine orders, and do nothing else.

mod body;
mod bucket;
mod clips;
mod commit;
mod connections;
mod failure;
mod form;
mod guard;
mod metrics;
mod routes;
mod transaction;
mod unread;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use axum::body::Bytes;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Semaphore, oneshot};

use crate::cache::Recent;
use crate::config::{Config, ServerOptions};
use crate::engine::{
    Accepted, Blueprint, Capacity, Change, Order, Outcome, Service, Stager, Status,
};
use crate::error::{Error, ErrorKind, Result, failed, require};
use crate::memory::Limits;
use crate::pipelines::{Language, Pipeline};
use crate::progress::Progress;
use connections::Connections;
use failure::Failure;
use transaction::Transactions;

/// After the drain's deadline, how long aborted requests get to be told so.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// How long the engine then gets to finish its batch and free its memory.
const TEARDOWN: Duration = Duration::from_secs(10);

/// A server that has its port, but has not loaded its model.
pub struct Server {
    listener: std::net::TcpListener,
    app: Arc<App>,
}

/// What the routes share.
struct App {
    config: Config,
    options: ServerOptions,
    /// Empty while the model loads.
    service: OnceLock<Service>,
    is_draining: AtomicBool,
    /// A permit for each KiB of request bodies that may be in memory.
    body_room: Arc<Semaphore>,
    /// Replies that their clients have yet to read.
    unsent_bytes: Arc<AtomicUsize>,
    /// Pictures that URLs point to, by reply: their media type and their bytes.
    pictures: Mutex<Recent<String, (&'static str, Vec<Bytes>)>>,
    clips: clips::Clips,
    decoding: tokio::sync::Mutex<()>,
    /// Health probes need no key, so they take turns.
    probing: tokio::sync::Mutex<()>,
    transactions: Arc<Transactions>,
    /// Updates take turns, so that only one at a time is being staged.
    updating: Arc<tokio::sync::Mutex<()>>,
    metrics: metrics::Metrics,
}

type Shared = axum::extract::State<Arc<App>>;

impl Server {
    /// Takes the port, so that one in use is found before a long download.
    pub fn bind(config: Config) -> Result<Self> {
        require!(
            !config.is_placeholder(),
            "a placeholder model cannot be served; `rollflow config` tries options with one"
        );
        let mut options = config.server_options()?;
        connections::allow_many_files();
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
        let (loaded, loading) = oneshot::channel();
        let app = self.app.clone();
        // Detached, so that a signal need not wait for a download.
        let loader = std::thread::Builder::new().spawn(move || loaded.send(app.load(&report)).ok());
        // The engine's threads have the cores; these only move bytes.
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
        let runtime =
            loader.and(runtime).map_err(|error| failed!("cannot start threads: {error}"))?;
        let app = self.app.clone();
        let result = runtime.block_on(self.serve(loading, on_ready));
        app.service.get().inspect(|service| service.stop(TEARDOWN));
        runtime.shutdown_background();
        result
    }

    async fn serve(
        self,
        loading: oneshot::Receiver<Result<()>>,
        on_ready: impl FnOnce(),
    ) -> Result<()> {
        let app = self.app;
        let broken = |error| failed!("cannot serve: {error}");
        let listener = tokio::net::TcpListener::from_std(self.listener).map_err(broken)?;
        let mut terminate = signal(SignalKind::terminate()).map_err(broken)?;
        let mut interrupt = signal(SignalKind::interrupt()).map_err(broken)?;
        let mut signalled =
            async || tokio::select! { _ = terminate.recv() => {} _ = interrupt.recv() => {} };
        let connections = Connections::new(routes::router(&app), &app.options);
        let load = async {
            loading.await.map_err(|_| failed!("loading the model panicked"))??;
            on_ready();
            std::future::pending::<Result<()>>().await
        };
        tokio::select! {
            () = connections.accept(listener) => {}
            failure = load => return failure,
            () = signalled() => {}
        }

        app.is_draining.store(true, Ordering::Relaxed);
        // A pause can no longer be lifted, so its requests are not waited for.
        let close = async |gives_up: bool| {
            if let Some(service) = app.service.get() {
                let aborted = service.control(move |queue| {
                    (gives_up || queue.is_paused())
                        .then(|| queue.abort(None, "the server shut down"))
                });
                aborted.await.ok();
            }
            connections.close().await;
        };
        tokio::select! {
            () = close(false) => return Ok(()),
            () = tokio::time::sleep(Duration::from_secs_f64(app.options.drain_timeout)) => {}
            () = signalled() => {}
        }
        tokio::time::timeout(LAST_WORDS, close(true)).await.ok();
        Ok(())
    }
}

impl App {
    fn new(config: Config, options: ServerOptions) -> Self {
        Self {
            service: OnceLock::new(),
            is_draining: AtomicBool::new(false),
            body_room: Arc::new(Semaphore::new(options.max_body_bytes.div_ceil(body::UNIT))),
            unsent_bytes: Arc::default(),
            pictures: Mutex::new(Recent::new(options.image_store_bytes)),
            clips: clips::Clips::new(options.video_store_bytes),
            decoding: tokio::sync::Mutex::new(()),
            probing: tokio::sync::Mutex::new(()),
            transactions: Arc::new(Transactions::new(Duration::from_secs_f64(
                options.weight_update_timeout,
            ))),
            updating: Arc::default(),
            metrics: metrics::Metrics::new(),
            config,
            options,
        }
    }

    fn load(&self, report: crate::progress::Report) -> Result<()> {
        let (engine, options) = (self.config.engine_options()?, &self.options);
        let engine = Blueprint::open(&engine, engine.selection(true, true), report)?.load()?;
        let limits = Limits {
            prompt_bytes: options.max_prompt_bytes,
            pixels: options.max_pixels,
            frames: options.max_frames,
            steps: options.max_steps,
            rows: options.max_rows,
            reply_bytes: options.max_reply_bytes,
            budget_bytes: options.memory_budget_bytes.unwrap_or(f64::INFINITY),
            gpu_share: options.mem_fraction_static,
        };
        let capacity = Capacity {
            limits,
            queued: options.max_queued_requests,
            running: options.max_running_requests,
        };
        let service = Service::start(engine, capacity)?;
        self.service.get_or_init(|| service);
        Ok(())
    }

    fn service(&self) -> Result<&Service> {
        let unavailable = |why| Err(Error::new(ErrorKind::Unavailable, why));
        match self.service.get() {
            None => unavailable("the model is loading"),
            Some(service) if !service.is_alive() => unavailable("the engine has stopped"),
            Some(service) => Ok(service),
        }
    }

    fn pipeline(&self) -> Result<&Arc<Pipeline>> {
        self.service()?.model.pipeline()
    }

    fn language(&self) -> Result<&Arc<Language>> {
        self.service()?.model.language()
    }

    fn served_name(&self) -> &str {
        self.options.served_model_name.as_deref().unwrap_or_default()
    }

    fn update_patience(&self) -> Duration {
        Duration::from_secs_f64(self.options.weight_update_timeout)
    }

    async fn change(&self, change: Change, accepted: Accepted) -> Result<Status> {
        self.service()?.change(change, accepted, self.update_patience()).await
    }

    /// Reads an update beside the engine.
    async fn stage<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Stager) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn =
            tokio::time::timeout(self.update_patience(), self.updating.clone().lock_owned()).await;
        let turn = turn.map_err(|_| Error::new(ErrorKind::Busy, "other updates are being read"))?;
        let stager = self.service()?.stager.clone();
        off_thread(move || {
            let _turn = turn;
            read(&stager)
        })
        .await
    }

    async fn run(&self, order: Order<'static>) -> Result<Outcome, Failure> {
        let unsent = self.unsent_bytes.load(Ordering::Relaxed) as f64;
        if self.options.memory_budget_bytes.is_some_and(|budget| unsent > budget) {
            let message =
                "replies that are not being read fill memory_budget_bytes; try again later";
            return Err(Error::new(ErrorKind::Busy, message).into());
        }
        let seconds = self.options.request_timeout;
        match tokio::time::timeout(Duration::from_secs_f64(seconds), self.service()?.submit(order))
            .await
        {
            Ok(outcome) => Ok(outcome?),
            Err(_) => Err(Error::new(
                ErrorKind::Aborted,
                format!("the request was aborted after request_timeout, {seconds} s"),
            )
            .into()),
        }
    }
}

/// Runs parsing or encoding beside the engine, without holding up other connections.
async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|_| failed!("a fault in rollflow: a panic"))?
}

#[cfg(test)]
mod tests {
    use axum::body::Body;
    use axum::http::Request;
    use tower_service::Service as _;

    use super::*;
    use crate::config::Resolver;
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

        let death =
            app.service().unwrap().control(|_| -> () { panic!("outside any request") }).await;
        assert_eq!(death.unwrap_err().kind(), ErrorKind::Unavailable);
        let failing = async {
            while health().await != 503 {
                tokio::task::yield_now().await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), failing).await.unwrap();
    }
}
