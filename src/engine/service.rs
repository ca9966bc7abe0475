//! An engine on a thread of its own, which alone touches its queue.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender, TrySendError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rollflow_kernels::{GpuMemory, SharedRange};
use tokio::sync::oneshot;

use super::diffusion::within_budget;
use super::queue::{Accepted, Caller, Pause, Queue, RequestMemory};
use super::ranks::Member;
use super::registry::Registry;
use super::{Change, Engine, Stager, Status, Tag};
use super::{Order, Outcome, PROMPT_CACHE_BYTES, ReplyCost};
use crate::cache::LruCache;
use crate::checkpoint::Tensors;
use crate::error::{Computed, Error, ErrorKind, Result, failed};
use crate::interrupt::{CancelFlag, Interrupt};
use crate::memory::{self, Limits, MemoryPool};
use crate::parallel::Health;
use crate::pipelines::Model;
use crate::rollout::request::{Fields, Lora};
use crate::rollout::{Provenance, Request};
use crate::sync::lock;
use crate::weights::{StagedWeights, ipc_error};

/// Room in the channel for control calls when it is full of requests.
const CONTROL_CALLS: usize = 256;

/// How often an engine whose requests cannot run looks for freed memory and for callers that have gone.
const STALLED_GLANCE: Duration = Duration::from_millis(10);

/// How long an abort waits to see its work freed. It has taken effect either way.
const ABORT_WAIT: Duration = Duration::from_secs(5);

type Command = Box<dyn FnOnce(&mut Queue, &Gauges) + Send>;

#[derive(Clone, Copy)]
pub struct Capacity {
    pub limits: Limits,
    /// Requests that are accepted at once, running or waiting.
    pub queued: usize,
    pub running: usize,
    /// The most that any one cache may hold.
    pub cache_bytes: usize,
}

/// What can be read without waiting for the engine's turn.
#[derive(Default)]
pub struct Gauges {
    running: AtomicUsize,
    is_paused: AtomicBool,
    is_stopping: AtomicBool,
    pub batches: AtomicU64,
    pub evaluations: AtomicU64,
}

impl Gauges {
    fn read_from(&self, queue: &Queue) {
        self.running.store(queue.running(), Relaxed);
        self.is_paused.store(queue.is_paused(), Relaxed);
    }
}

pub struct Service {
    commands: SyncSender<Command>,
    registry: Arc<Registry>,
    interrupt: Arc<Interrupt>,
    /// Each sleep that has been asked for and is not yet over holds a clone.
    pending_sleeps: Arc<()>,
    capacity: Capacity,
    thread: std::thread::JoinHandle<()>,
    status: Arc<Mutex<Status>>,
    pub stager: Arc<Stager>,
    pub gauges: Arc<Gauges>,
    /// As it was loaded.
    pub provenance: Provenance,
    pub model: Model,
    pub members: Vec<Member>,
    pub health: Health,
}

pub enum SharedBucket {
    Staged(StagedWeights),
    /// It has yet to be staged.
    OnHost(Tensors<'static>),
}

fn stopped() -> Error {
    Error::new(ErrorKind::Unavailable, "the engine has stopped")
}

impl Service {
    pub fn start(engine: Engine, capacity: Capacity, account: Arc<MemoryPool>) -> Result<Self> {
        *engine.prompts() = LruCache::new(PROMPT_CACHE_BYTES.min(capacity.cache_bytes));
        let interrupt = engine.interrupt.clone();
        let (commands, inbox) = mpsc::sync_channel(capacity.queued + CONTROL_CALLS);
        let (provenance, model) = (engine.provenance.clone(), engine.model.clone());
        let (status, stager) = (Arc::new(Mutex::new(engine.status())), engine.stager.clone());
        let (members, health) = (engine.members.clone(), engine.health());
        let gauges = Arc::new(Gauges::default());
        let own_gauges = gauges.clone();
        let thread = std::thread::Builder::new().name("engine".to_owned()).spawn(move || {
            engine.runner.clone().run(move || {
                work(
                    Queue::new(engine.into(), capacity.limits, account, capacity.running),
                    &inbox,
                    &own_gauges,
                )
            });
        });
        let thread =
            thread.map_err(|error| failed!("cannot start the engine's thread: {error}"))?;
        Ok(Self {
            commands,
            registry: Registry::new(capacity.queued),
            interrupt,
            pending_sleeps: Arc::default(),
            capacity,
            thread,
            status,
            stager,
            gauges,
            provenance,
            model,
            members,
            health,
        })
    }

    /// Ends all work and frees the engine. A process that exits while a GPU is still being closed
    /// can crash in NVIDIA's libraries, so this waits for that.
    pub fn stop(&self, patience: Duration) {
        self.gauges.is_stopping.store(true, Relaxed);
        let _urgent = self.interrupt.stop_batches();
        self.send(Box::new(|_, _| {})).ok();
        let start = Instant::now();
        while self.is_alive() && start.elapsed() < patience {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn limits(&self) -> Limits {
        self.capacity.limits
    }

    pub fn is_alive(&self) -> bool {
        !self.thread.is_finished()
    }

    pub fn is_paused(&self) -> bool {
        self.gauges.is_paused.load(Relaxed)
    }

    pub fn status(&self) -> Status {
        let mut status = lock(&self.status).clone();
        if self.is_falling_asleep() {
            status
                .obstacle
                .get_or_insert_with(|| "the engine is falling asleep; wake it first".to_owned());
        }
        status
    }

    /// From the moment that a sleep is asked for, new requests are refused.
    pub fn is_falling_asleep(&self) -> bool {
        Arc::strong_count(&self.pending_sleeps) > 1
    }

    /// Ends the requests that have this id, or all. Their callers hear of it at once.
    pub async fn abort(&self, id: Option<&str>, why: &'static str) {
        if self.registry.abort(id, why) {
            tokio::time::timeout(ABORT_WAIT, self.control(Queue::drop_cancelled)).await.ok();
        }
    }

    pub fn abort_count(&self) -> u64 {
        self.registry.abort_count()
    }

    pub async fn pause(&self, mode: Pause) -> Result<()> {
        let urgent = (!matches!(mode, Pause::InPlace)).then(|| self.interrupt.stop_batches());
        self.control(move |queue| {
            drop(urgent);
            queue.pause(mode)
        })
        .await
    }

    /// Waits up to `patience` for running requests. It goes ahead even if the future is dropped.
    pub async fn change(
        &self,
        change: Change,
        accepted: Accepted,
        patience: Duration,
    ) -> Result<Status> {
        let ((reply, outcome), published) = (oneshot::channel(), self.status.clone());
        let pending_sleep =
            matches!(change, Change::Sleep { .. }).then(|| self.pending_sleeps.clone());
        let urgent = (accepted != Accepted::Finish).then(|| self.interrupt.stop_batches());
        let tell = move |outcome: Result<Status>| {
            if let Ok(status) = &outcome {
                lock(&published).clone_from(status);
            }
            drop(pending_sleep);
            reply.send(outcome).ok();
        };
        self.send(Box::new(move |queue, _| {
            drop(urgent);
            queue.change(change, accepted, patience, Box::new(tell))
        }))?;
        self.answer(outcome).await?
    }

    /// Copies a trainer's bucket, between two batches.
    pub async fn copy_shared(
        &self,
        range: SharedRange,
        tensors: Tensors<'static>,
        targets: Option<Vec<String>>,
    ) -> Result<SharedBucket> {
        let copy = move |queue: &mut Queue| {
            let (engine, kernels) = (queue.engine(), queue.engine().kernels());
            // An engine whose weights are asleep has lent its memory to the trainer.
            if !engine.asleep.contains(&Tag::Weights)
                && let Some(staged) = engine.stager.catalog.stage_on_gpu(
                    kernels,
                    &range,
                    &tensors,
                    targets.as_deref(),
                )?
            {
                return Ok(SharedBucket::Staged(staged));
            }
            tracing::info!(bytes = range.bytes.len(), "staging a cuda_ipc bucket on the host");
            memory::require(2.0 * range.bytes.len() as f64, "the bucket", "send smaller ones")?;
            Ok(SharedBucket::OnHost(
                tensors.copied_to(kernels.read_shared(&range).map_err(ipc_error)?),
            ))
        };
        self.control(copy).await?
    }

    /// `None` for a CPU. A GPU is asked between batches, since a call could break a capture.
    pub async fn gpu_memory(&self) -> Result<Option<GpuMemory>> {
        if self.provenance.engine.device == "cpu" {
            return Ok(None);
        }
        self.control(|queue| queue.engine().kernels().gpu_memory(0)).await?.computed()
    }

    /// How many requests are running, and how many waiting.
    pub fn load(&self) -> (usize, usize) {
        let accepted = self.registry.unfinished();
        let running = self.gauges.running.load(Relaxed).min(accepted);
        (running, accepted - running)
    }

    /// Refuses now what [`submit`](Self::submit) would refuse on an idle host. Otherwise
    /// returns the request with its defaults filled in.
    pub fn foresee(&self, request: &Request, reply_cost: ReplyCost) -> Result<Fields> {
        let is_on_gpu = self.provenance.engine.device != "cpu";
        let fields = within_budget(
            self.model.pipeline()?,
            self.capacity.limits,
            request,
            is_on_gpu,
            reply_cost,
        )?;
        let status = self.status();
        status.obstacle.map_or(Ok(()), |why| Err(Error::new(ErrorKind::WrongState, why)))?;
        let is_missing = |lora: &&Lora| status.adapters.iter().all(|own| own.name != lora.name);
        if let Some(Lora { name, .. }) = fields.lora.iter().flatten().find(is_missing) {
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("there is no lora adapter `{name}`"),
            ));
        }
        if self.registry.is_full() { Err(self.registry.queue_is_full()) } else { Ok(fields) }
    }

    /// Dropping the future ends the work. `aborts_before` is the abort count when the request arrived.
    pub async fn submit(
        &self,
        order: Order<'static>,
        memory: RequestMemory,
        aborts_before: u64,
    ) -> Result<Outcome> {
        struct CancelOnDrop(CancelFlag);
        impl Drop for CancelOnDrop {
            fn drop(&mut self) {
                self.0.set();
            }
        }
        let place = self.registry.register(&order, aborts_before)?;
        let handle = place.handle.clone();
        let _caller = CancelOnDrop(handle.cancelled.clone());
        let (reply, outcome) = oneshot::channel();
        self.send(Box::new(move |queue, _| queue.accept(order, Caller { reply, place, memory })))?;
        tokio::select! {
            biased;
            error = handle.aborted() => Err(error),
            outcome = self.answer(outcome) => outcome?,
        }
    }

    /// Runs `change` between two batches.
    pub async fn control<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Queue) -> T + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.send(Box::new(move |queue, gauges| {
            let value = change(queue);
            gauges.read_from(queue);
            reply.send(value).ok();
        }))?;
        self.answer(answer).await
    }

    /// The engine's thread may be stuck behind a rank that is lost, so callers do not wait for it.
    async fn answer<T>(&self, answer: oneshot::Receiver<T>) -> Result<T> {
        tokio::select! {
            biased;
            error = self.health.lost() => Err(error),
            answer = answer => answer.map_err(|_| stopped()),
        }
    }

    fn send(&self, command: Command) -> Result<()> {
        self.commands.try_send(command).map_err(|error| match error {
            TrySendError::Full(_) => self.registry.queue_is_full(),
            TrySendError::Disconnected(_) => stopped(),
        })
    }
}

fn work(mut queue: Queue, inbox: &Receiver<Command>, gauges: &Gauges) {
    while !gauges.is_stopping.load(Relaxed) {
        queue.admit();
        let first = match (queue.is_empty(), queue.has_work()) {
            (true, _) => inbox.recv().map_err(|_| RecvTimeoutError::Disconnected),
            (false, false) => inbox.recv_timeout(STALLED_GLANCE),
            (false, true) => inbox.recv_timeout(Duration::ZERO),
        };
        if matches!(first, Err(RecvTimeoutError::Disconnected)) {
            return;
        }
        // Bounded, so that a flood of calls cannot keep the engine from working.
        for command in first.into_iter().chain(inbox.try_iter().take(CONTROL_CALLS)) {
            command(&mut queue, gauges);
        }
        queue.admit();
        gauges.read_from(&queue);
        let evaluations = queue.tick();
        gauges.evaluations.fetch_add(evaluations as u64, Relaxed);
        gauges.batches.fetch_add((evaluations > 0).into(), Relaxed);
        gauges.read_from(&queue);
    }
}
