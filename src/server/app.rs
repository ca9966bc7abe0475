//! What the routes share, and their ways to the engine.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use axum::body::Bytes;
use tokio::sync::Semaphore;

use super::transaction::Transactions;
use super::{Failure, body, clips, metrics};
use crate::cache::Recent;
use crate::config::{Config, ServerOptions};
use crate::engine::{
    Accepted, Blueprint, Capacity, Change, Order, Outcome, Service, Stager, Status,
};
use crate::error::{Error, ErrorKind, Result, failed};
use crate::memory::Limits;
use crate::pipelines::{Language, Pipeline};

pub struct App {
    pub config: Config,
    pub options: ServerOptions,
    /// Empty while the model loads.
    pub service: OnceLock<Service>,
    pub is_draining: AtomicBool,
    /// A permit for each KiB of request bodies that may be in memory.
    pub body_room: Arc<Semaphore>,
    /// Replies that their clients have yet to read.
    pub unsent_bytes: Arc<AtomicUsize>,
    /// Pictures that URLs point to, by reply: their media type and their bytes.
    pub pictures: Mutex<Recent<String, (&'static str, Vec<Bytes>)>>,
    pub clips: clips::Clips,
    pub decoding: tokio::sync::Mutex<()>,
    /// Health probes need no key, so they take turns.
    pub probing: tokio::sync::Mutex<()>,
    pub transactions: Arc<Transactions>,
    /// Updates take turns, so that only one at a time is being staged.
    pub updating: Arc<tokio::sync::Mutex<()>>,
    pub metrics: metrics::Metrics,
}

pub type Shared = axum::extract::State<Arc<App>>;

impl App {
    pub fn new(config: Config, options: ServerOptions) -> Self {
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

    pub fn load(&self, report: crate::progress::Report) -> Result<()> {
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

    pub fn service(&self) -> Result<&Service> {
        let unavailable = |why| Err(Error::new(ErrorKind::Unavailable, why));
        match self.service.get() {
            None => unavailable("the model is loading"),
            Some(service) if !service.is_alive() => unavailable("the engine has stopped"),
            Some(service) => service.health.check().map(|()| service),
        }
    }

    pub fn pipeline(&self) -> Result<&Arc<Pipeline>> {
        self.service()?.model.pipeline()
    }

    pub fn language(&self) -> Result<&Arc<Language>> {
        self.service()?.model.language()
    }

    pub fn served_name(&self) -> &str {
        self.options.served_model_name.as_deref().unwrap_or_default()
    }

    pub fn update_patience(&self) -> Duration {
        Duration::from_secs_f64(self.options.weight_update_timeout)
    }

    pub async fn change(&self, change: Change, accepted: Accepted) -> Result<Status> {
        self.service()?.change(change, accepted, self.update_patience()).await
    }

    /// Reads an update beside the engine.
    pub async fn stage<T: Send + 'static>(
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

    pub async fn run(&self, order: Order<'static>) -> Result<Outcome, Failure> {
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
pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|_| failed!("a fault in rollflow: a panic"))?
}
