//! What the routes share, and their ways to the engine.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use axum::body::Bytes;
use serde::Serialize;
use tokio::sync::Semaphore;

use super::weight_sync::WeightSync;
use super::{body, defaults, metrics, video_store};
use crate::cache::LruCache;
use crate::config::Config;
use crate::engine::{AsyncEngine, Capacity, Change, Engine, EngineStatus, InFlight};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Limits, MemoryPool};
use crate::options::ServerOptions;
use crate::pipelines::{LanguageModel, Pipeline};
use crate::runner::ModelLoader;

/// The prompt cache, the image store and the video store each hold at most this share of the budget,
/// unless a store is given a size.
const CACHE_BUDGETS: f64 = 1.0 / 8.0;

pub struct App {
    pub config: Config,
    pub options: ServerOptions,
    /// Empty while the model loads.
    pub engine: OnceLock<AsyncEngine>,
    pub is_draining: AtomicBool,
    /// A permit for each KiB of request bodies that may be in memory.
    pub body_room: Arc<Semaphore>,
    pub memory: Arc<MemoryPool>,
    cache_bytes: usize,
    has_private_path: bool,
    /// Images that URLs point to, by reply: their media type and their bytes.
    pub image_store: Mutex<LruCache<String, (&'static str, Vec<Bytes>)>>,
    pub videos: video_store::VideoStore,
    /// Held by parsing, decoding or tokenizing that takes much memory.
    pub heavy_work: Arc<Semaphore>,
    /// Half of the worker threads, which is all that large requests may take.
    pub large_work: Arc<Semaphore>,
    /// Health probes need no key, so they take turns.
    pub probing: tokio::sync::Mutex<()>,
    pub weight_sync: Arc<WeightSync>,
    /// Updates take turns, so that only one at a time is being staged.
    pub updating: Arc<tokio::sync::Mutex<()>>,
    pub metrics: metrics::Metrics,
}

pub type Shared = axum::extract::State<Arc<App>>;

impl App {
    pub fn new(config: Config, mut options: ServerOptions) -> Self {
        let budget = options.memory_budget_bytes.unwrap_or(f64::INFINITY);
        crate::memory::purge_eagerly_under(budget);
        let cache_bytes = (CACHE_BUDGETS * budget) as usize;
        let stores = [
            ("image_store_bytes", &mut options.image_store_bytes),
            ("video_store_bytes", &mut options.video_store_bytes),
        ];
        for (_, bytes) in stores.into_iter().filter(|(name, _)| !config.is_given(name)) {
            *bytes = cache_bytes.min(*bytes);
        }
        let is_local =
            config.value("model").as_str().is_some_and(|model| Path::new(model).exists());
        let body_permits = options.max_body_bytes.div_ceil(body::BYTES_PER_PERMIT);
        let update_timeout = Duration::from_secs_f64(options.weight_update_timeout);
        Self {
            engine: OnceLock::new(),
            is_draining: AtomicBool::new(false),
            body_room: Arc::new(Semaphore::new(body_permits)),
            memory: MemoryPool::new(budget),
            cache_bytes,
            has_private_path: is_local && options.is_public(),
            image_store: Mutex::new(LruCache::new(options.image_store_bytes)),
            videos: video_store::VideoStore::new(options.video_store_bytes),
            heavy_work: Arc::new(Semaphore::new(1)),
            large_work: Arc::new(Semaphore::new(super::WORKER_THREADS / 2)),
            probing: tokio::sync::Mutex::new(()),
            weight_sync: Arc::new(WeightSync::new(update_timeout)),
            updating: Arc::default(),
            metrics: metrics::Metrics::new(),
            config,
            options,
        }
    }

    pub fn load(&self, report: crate::progress::Report) -> Result<()> {
        let options = self.config.engine_options()?;
        let loader = ModelLoader::open(&options, options.selection(true, true), report)?;
        defaults::check(&self.options, &loader.model)?;
        let mut engine = Engine::start(loader)?;
        if let Some(names) = &self.options.default_lora {
            let names = if names == &["none"] { &[][..] } else { names };
            engine.activate_only(names).map_err(|error| error.within("default_lora"))?;
        }
        if self.options.is_public() {
            engine.rename_paths(|path| {
                if Path::new(path).exists() { last_part(path) } else { path }.to_owned()
            });
        }
        let options = &self.options;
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
            max_queued: options.max_queued_requests,
            max_running: options.max_running_requests,
            encoder_cache_bytes: self.cache_bytes,
        };
        let engine = AsyncEngine::start(engine, capacity, self.memory.clone())?;
        self.engine.get_or_init(|| engine);
        Ok(())
    }

    pub fn engine(&self) -> Result<&AsyncEngine> {
        let unavailable = |why| Err(Error::new(ErrorKind::Unavailable, why));
        match self.engine.get() {
            None => unavailable("the model is loading"),
            Some(engine) if !engine.is_alive() => unavailable("the engine has stopped"),
            Some(engine) => engine.health.check().map(|()| engine),
        }
    }

    pub fn pipeline(&self) -> Result<&Arc<Pipeline>> {
        self.engine()?.model.pipeline()
    }

    pub fn language(&self) -> Result<&Arc<LanguageModel>> {
        self.engine()?.model.language()
    }

    pub fn served_name(&self) -> &str {
        self.public_name(self.options.served_model_name.as_deref().unwrap_or_default())
    }

    /// What requests may call the model.
    pub fn model_names(&self) -> [&str; 2] {
        [self.served_name(), self.options.served_model_name.as_deref().unwrap_or_default()]
    }

    pub fn request_timeout(&self) -> Duration {
        Duration::from_secs_f64(self.options.request_timeout)
    }

    pub fn update_timeout(&self) -> Duration {
        Duration::from_secs_f64(self.options.weight_update_timeout)
    }

    pub async fn change(&self, change: Change, in_flight: InFlight) -> Result<EngineStatus> {
        self.engine()?.change(change, in_flight, self.update_timeout()).await
    }

    /// A public server calls a local model by its folder's or its file's name alone.
    pub fn public_name<'a>(&self, model: &'a str) -> &'a str {
        let is_private = self.has_private_path && self.config.value("model") == model;
        if is_private { last_part(model) } else { model }
    }

    pub fn state(&self) -> Readiness {
        let Some(engine) = self.engine.get() else { return Readiness::Loading };
        let status = engine.status();
        match () {
            () if self.engine().is_err() => Readiness::Stopped,
            () if self.is_draining.load(Ordering::Relaxed) => Readiness::ShuttingDown,
            () if !status.asleep.is_empty() => Readiness::Asleep,
            () if engine.is_falling_asleep() => Readiness::FallingAsleep,
            () if status.why_not_ready.is_some() => Readiness::MissingWeights,
            () if engine.is_paused() => Readiness::Paused,
            () => Readiness::Ready,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Readiness {
    Loading,
    Ready,
    Paused,
    FallingAsleep,
    Asleep,
    MissingWeights,
    ShuttingDown,
    Stopped,
}

fn last_part(path: &str) -> &str {
    Path::new(path).file_name().and_then(|name| name.to_str()).unwrap_or(path)
}
