//! The engine as a server uses it. [`EngineCore`] runs on a thread of its own, and handlers send it
//! commands over a bounded channel, which it takes up between two batches.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender, TrySendError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rollflow_kernels::{GpuMemory, SharedRange};
use tokio::sync::oneshot;

use super::active::{Caller, RequestMemory};
use super::control::{Change, InFlight, PauseMode, PendingChange};
use super::core::EngineCore;
use super::diffusion::{EncoderCache, MemoryEstimate};
use super::offline::Engine;
use super::policy::check_loras;
use super::registry::Registry;
use super::request::EngineRequest;
use super::state::EngineStatus;
use crate::checkpoint::Tensors;
use crate::error::{Computed, Error, ErrorKind, Result, failed};
use crate::executor::{Executor, RankInfo};
use crate::interrupt::{CancelFlag, Interrupt};
use crate::memory::{self, Limits, MemoryPool};
use crate::parallel::Health;
use crate::pipelines::Model;
use crate::request::{DiffusionParams, Params, Provenance, RequestOutput};
use crate::runner::{MAX_SEQUENCES, WeightUpdater};
use crate::sync::lock;
use crate::weights::{SharedBucket, StagedWeights, ipc_error};

/// Room in the channel for control calls when it is full of requests.
const CONTROL_CALLS: usize = 256;

/// How often an engine whose requests cannot run looks for freed memory and for callers that have gone.
const STALLED_POLL: Duration = Duration::from_millis(10);

/// How long an abort waits to see its work freed. It has taken effect either way.
const ABORT_WAIT: Duration = Duration::from_secs(5);

type Command = Box<dyn FnOnce(&mut EngineCore, &Gauges) + Send>;

#[derive(Clone, Copy)]
pub struct Capacity {
    pub limits: Limits,
    /// Requests that are accepted at once, running or waiting.
    pub max_queued: usize,
    pub max_running: usize,
    pub encoder_cache_bytes: usize,
}

/// What can be read without waiting for the engine's thread.
#[derive(Default)]
pub struct Gauges {
    is_paused: AtomicBool,
    is_stopping: AtomicBool,
    pub batches: AtomicU64,
    /// Denoiser evaluations, or tokens.
    pub batch_rows: AtomicU64,
}

pub struct AsyncEngine {
    commands: SyncSender<Command>,
    thread: std::thread::JoinHandle<()>,
    registry: Arc<Registry>,
    interrupt: Arc<Interrupt>,
    /// Each sleep that has been asked for and is not yet over holds a clone.
    pending_sleeps: Arc<()>,
    status: Arc<Mutex<EngineStatus>>,
    pub limits: Limits,
    pub updater: Arc<WeightUpdater>,
    pub gauges: Arc<Gauges>,
    /// Of the model as it was loaded.
    pub provenance: Provenance,
    pub model: Model,
    pub ranks: Vec<RankInfo>,
    pub health: Health,
}

pub enum IpcBucket {
    Staged(StagedWeights),
    /// It has yet to be staged.
    OnHost(Tensors<'static>),
}

fn stopped() -> Error {
    Error::new(ErrorKind::Unavailable, "the engine has stopped")
}

fn run_loop(mut core: EngineCore, commands: &Receiver<Command>, gauges: &Gauges) {
    while !gauges.is_stopping.load(Relaxed) {
        core.admit();
        let first = match (core.is_empty(), core.has_work()) {
            (true, _) => commands.recv().map_err(|_| RecvTimeoutError::Disconnected),
            (false, false) => commands.recv_timeout(STALLED_POLL),
            (false, true) => commands.recv_timeout(Duration::ZERO),
        };
        if matches!(first, Err(RecvTimeoutError::Disconnected)) {
            return;
        }
        // Bounded, so that a flood of calls cannot keep the engine from working.
        for command in first.into_iter().chain(commands.try_iter().take(CONTROL_CALLS)) {
            command(&mut core, gauges);
        }
        let rows = core.step();
        gauges.batch_rows.fetch_add(rows as u64, Relaxed);
        gauges.batches.fetch_add((rows > 0).into(), Relaxed);
    }
}

impl AsyncEngine {
    pub fn start(engine: Engine, capacity: Capacity, memory: Arc<MemoryPool>) -> Result<Self> {
        let Engine { mut state, updater } = engine;
        state.encoder_cache = Arc::new(EncoderCache::new(capacity.encoder_cache_bytes));
        let (commands, receiver) = mpsc::sync_channel(capacity.max_queued + CONTROL_CALLS);
        let gauges = Arc::new(Gauges::default());
        let Capacity { limits, max_running, .. } = capacity;
        Ok(Self {
            commands,
            registry: Registry::new(capacity.max_queued),
            interrupt: state.runner().interrupt.clone(),
            pending_sleeps: Arc::default(),
            status: Arc::new(Mutex::new(state.status())),
            limits,
            updater,
            gauges: gauges.clone(),
            provenance: state.policies.provenance.clone(),
            model: state.runner().model.clone(),
            ranks: state.executor.ranks.clone(),
            health: state.executor.health(),
            thread: std::thread::Builder::new()
                .name("engine".to_owned())
                .spawn(move || {
                    let compute = state.runner().compute.clone();
                    let core = move || EngineCore::new(state, limits, memory, max_running);
                    compute.run(move || run_loop(core(), &receiver, &gauges))
                })
                .map_err(|error| failed!("cannot start the engine's thread: {error}"))?,
        })
    }

    /// Runs a request. Dropping the future ends its work. `aborts_before` is the
    /// [`abort_count`](Self::abort_count) when the request arrived.
    pub async fn generate(
        &self,
        request: EngineRequest,
        memory: RequestMemory,
        aborts_before: u64,
    ) -> Result<RequestOutput> {
        struct CancelOnDrop(CancelFlag);
        impl Drop for CancelOnDrop {
            fn drop(&mut self) {
                self.0.set();
            }
        }
        let registration = self.registry.register(&request, aborts_before)?;
        let handle = registration.handle.clone();
        let _cancel = CancelOnDrop(handle.cancelled.clone());
        let (reply, output) = oneshot::channel();
        let caller = Caller { reply, registration, memory };
        self.send(Box::new(move |core, _| core.add_request(request, caller)))?;
        tokio::select! {
            biased;
            error = handle.aborted() => Err(error),
            output = self.receive(output) => output?,
        }
    }

    /// Refuses now what [`generate`](Self::generate) would refuse on an idle host.
    pub fn check_admissible(&self, params: &DiffusionParams) -> Result<()> {
        MemoryEstimate::new(params, self.model.pipeline()?, self.limits, self.is_on_gpu())?;
        let status = self.status();
        if let Some(why) = status.why_not_ready {
            return Err(Error::new(ErrorKind::WrongState, why));
        }
        let loaded: Vec<_> = status.adapters.iter().map(|adapter| adapter.name.as_str()).collect();
        let wanted = params.fields.lora.as_deref().unwrap_or_default();
        check_loras(&loaded, wanted).map_err(|error| error.for_field("lora"))?;
        if self.registry.is_full() { Err(self.registry.queue_is_full()) } else { Ok(()) }
    }

    /// How many requests like this one fill a batch.
    pub fn requests_per_batch(&self, params: &Params) -> Result<usize> {
        let samples = params.fields().sample_seeds().len();
        let Params::Diffusion(params) = params else { return Ok(MAX_SEQUENCES.div_ceil(samples)) };
        let pipeline = self.model.pipeline()?;
        let estimate = MemoryEstimate::new(params, pipeline, self.limits, self.is_on_gpu())?;
        Ok(estimate.batch_size.div_ceil(samples * params.fields.cfg_branches().len()))
    }

    /// Ends the requests that have this id, or all. Their callers hear of it at once.
    pub async fn abort(&self, id: Option<&str>, why: &'static str) {
        if self.registry.abort(id, why) {
            let freed = self.between_batches(|core| core.scheduler.drop_cancelled());
            tokio::time::timeout(ABORT_WAIT, freed).await.ok();
        }
    }

    pub fn abort_count(&self) -> u64 {
        self.registry.abort_count()
    }

    pub async fn pause(&self, mode: PauseMode) -> Result<()> {
        let stop = (!matches!(mode, PauseMode::InPlace)).then(|| self.interrupt.stop_batches());
        self.between_batches(move |core| {
            drop(stop);
            core.control.pause(mode, &mut core.scheduler)
        })
        .await
    }

    pub async fn resume(&self) -> Result<()> {
        self.between_batches(|core| core.control.is_paused = false).await
    }

    /// Clears the caches and returns true, unless there is work to do.
    pub async fn flush_cache(&self) -> Result<bool> {
        self.between_batches(|core| core.flush()).await
    }

    /// Waits up to `timeout` for running requests. It goes ahead even if the future is dropped.
    pub async fn change(
        &self,
        change: Change,
        in_flight: InFlight,
        timeout: Duration,
    ) -> Result<EngineStatus> {
        let (sender, outcome) = oneshot::channel();
        let shared_status = self.status.clone();
        let sleep = matches!(change, Change::Sleep { .. }).then(|| self.pending_sleeps.clone());
        let stop = (in_flight != InFlight::Finish).then(|| self.interrupt.stop_batches());
        let reply = Box::new(move |outcome: Result<EngineStatus>| {
            if let Ok(status) = &outcome {
                lock(&shared_status).clone_from(status);
            }
            drop(sleep);
            sender.send(outcome).ok();
        });
        self.send(Box::new(move |core, _| {
            drop(stop);
            let arrival = Instant::now();
            core.change(PendingChange { change, in_flight, arrival, timeout, reply })
        }))?;
        self.receive(outcome).await?
    }

    /// Copies a bucket of weights out of a trainer's GPU memory.
    pub async fn copy_ipc_bucket(
        &self,
        range: SharedRange,
        tensors: Tensors<'static>,
        targets: Option<Vec<String>>,
    ) -> Result<IpcBucket> {
        self.with_executor(move |Executor { runner, .. }| {
            let kernels = runner.kernels();
            let catalog = &runner.weights.catalog;
            let reserve = runner.staging_reserve()?;
            let bucket = SharedBucket { kernels, range: &range };
            if let Some(staged) =
                catalog.stage_on_gpu(bucket, &tensors, targets.as_deref(), reserve)?
            {
                return Ok(IpcBucket::Staged(staged));
            }
            tracing::info!(bytes = range.bytes.len(), "staging a cuda_ipc bucket on the host");
            memory::require(2.0 * range.bytes.len() as f64, "the bucket", "send smaller ones")?;
            let bytes = kernels.read_shared(&range).map_err(ipc_error)?;
            Ok(IpcBucket::OnHost(tensors.copied_to(bytes)))
        })
        .await
    }

    /// `None` for a CPU.
    pub async fn gpu_memory(&self) -> Result<Option<GpuMemory>> {
        if !self.is_on_gpu() {
            return Ok(None);
        }
        self.with_executor(|executor| executor.runner.kernels().gpu_memory(0).computed()).await
    }

    /// Reads the model between two batches, since a call to a GPU could break a graph's capture.
    pub async fn with_executor<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Executor) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.between_batches(|core| read(&core.state.executor)).await?
    }

    async fn between_batches<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut EngineCore) -> T + Send + 'static,
    ) -> Result<T> {
        let (sender, value) = oneshot::channel();
        self.send(Box::new(move |core, gauges| {
            let value = work(core);
            gauges.is_paused.store(core.control.is_paused, Relaxed);
            sender.send(value).ok();
        }))?;
        self.receive(value).await
    }

    fn send(&self, command: Command) -> Result<()> {
        self.commands.try_send(command).map_err(|error| match error {
            TrySendError::Full(_) => self.registry.queue_is_full(),
            TrySendError::Disconnected(_) => stopped(),
        })
    }

    /// The engine's thread may be stuck behind a rank that is lost, so callers do not wait for it then.
    async fn receive<T>(&self, value: oneshot::Receiver<T>) -> Result<T> {
        tokio::select! {
            biased;
            error = self.health.lost() => Err(error),
            value = value => value.map_err(|_| stopped()),
        }
    }

    /// Ends all work and frees the engine. A process that exits while a GPU is still being closed
    /// can crash in NVIDIA's libraries, so this waits for that.
    pub fn stop(&self, timeout: Duration) {
        self.gauges.is_stopping.store(true, Relaxed);
        let _stop = self.interrupt.stop_batches();
        self.send(Box::new(|_, _| {})).ok();
        let start = Instant::now();
        while self.is_alive() && start.elapsed() < timeout {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn is_alive(&self) -> bool {
        !self.thread.is_finished()
    }

    pub fn is_paused(&self) -> bool {
        self.gauges.is_paused.load(Relaxed)
    }

    fn is_on_gpu(&self) -> bool {
        self.provenance.engine.device != "cpu"
    }

    /// From the moment that a sleep is asked for, new requests are refused.
    pub fn is_falling_asleep(&self) -> bool {
        Arc::strong_count(&self.pending_sleeps) > 1
    }

    pub fn status(&self) -> EngineStatus {
        let mut status = lock(&self.status).clone();
        if self.is_falling_asleep() {
            let why = "the engine is falling asleep; wake it first";
            status.why_not_ready.get_or_insert_with(|| why.to_owned());
        }
        status
    }

    /// How many requests are running, and how many waiting.
    pub fn load(&self) -> (usize, usize) {
        self.registry.load()
    }
}
