//! The requests that an engine has accepted: which wait, which run, and how they end early.

mod admission;
mod changes;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use serde::Deserialize;
use tokio::sync::oneshot;

use super::diffusion::{self, Evaluate};
use super::registry::Place;
use super::work::{self, Order, Outcome, Running, Task, contained};
use super::{Engine, Status};
use crate::error::{Error, ErrorKind, Result, wrong_state};
use crate::memory::{DeviceBudget, Limits, MemoryPool, Purpose, Reservation};
pub use changes::Accepted;
use changes::Pending;

/// What becomes of running requests when the engine is paused. New ones always wait.
#[derive(Clone, Copy, Default, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Pause {
    /// They end with an error, as do those that were waiting.
    #[default]
    Abort,
    /// Their work is freed, and they start again later.
    Retract,
    /// They stay as they are.
    InPlace,
}

/// A request's two entries in the memory account, which its route and the queue both hold.
#[derive(Clone)]
pub struct RequestMemory {
    pub input: Reservation,
    /// Empty until the request starts.
    running: Reservation,
}

impl RequestMemory {
    pub fn new(account: &Arc<MemoryPool>) -> Self {
        Self { input: account.reservation(), running: account.reservation() }
    }

    /// For a reply whose tokens turn out longer than was reserved for.
    pub fn cover_reply(&self, bytes: f64) -> Result<()> {
        self.running.resize(Purpose::Running, bytes.max(self.running.bytes()))
    }

    pub fn bytes(&self) -> f64 {
        self.input.bytes() + self.running.bytes()
    }
}

pub struct Caller {
    pub reply: oneshot::Sender<Result<Outcome>>,
    pub place: Place,
    pub memory: RequestMemory,
}

impl Caller {
    /// The place is given up first, so that whoever hears of the end finds it free.
    fn tell(self, result: Result<Outcome>) {
        drop((self.place, self.memory));
        self.reply.send(result).ok();
    }
}

struct Entry {
    task: Task<'static>,
    caller: Caller,
    since: Instant,
    /// The adapters that it started with.
    adapters: Vec<String>,
}

pub struct Queue {
    engine: Arc<Engine>,
    limits: Limits,
    account: Arc<MemoryPool>,
    most_running: usize,
    waiting: VecDeque<Entry>,
    running: Vec<(Entry, Running<'static>)>,
    is_paused: bool,
    pending: VecDeque<Pending>,
    status: Status,
}

impl Queue {
    pub fn new(
        engine: Arc<Engine>,
        limits: Limits,
        account: Arc<MemoryPool>,
        most_running: usize,
    ) -> Self {
        Self {
            status: engine.status(),
            pending: VecDeque::new(),
            engine,
            limits,
            account,
            most_running,
            waiting: VecDeque::new(),
            running: Vec::new(),
            is_paused: false,
        }
    }

    pub fn running(&self) -> usize {
        self.running.iter().map(|(_, running)| running.unfinished()).sum()
    }

    /// Whether the next tick has a batch to run.
    pub fn has_work(&self) -> bool {
        !self.running.is_empty() && !self.is_paused
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// Whether there are requests, but nothing to do for them until a call arrives.
    fn is_stalled(&self) -> bool {
        self.is_paused || self.status.obstacle.is_some()
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    pub fn accept(&mut self, order: Order<'static>, caller: Caller) {
        let balance = self.account.usage();
        let reclaimable = (balance.running + balance.replies) as f64;
        let room = DeviceBudget { limits: self.limits, reclaimable, ..self.engine.room() };
        let check = || {
            self.engine.check_ready()?;
            if self.is_falling_asleep() {
                return Err(wrong_state!("the engine is falling asleep; wake it first"));
            }
            let input = &caller.memory.input;
            input.resize(Purpose::Input, order.input_bytes().max(input.bytes()))?;
            let task = Task::new(&self.engine.model, room, order)?;
            self.account.check(task.bytes())?;
            // A change that is waiting may bring the adapter. They are chosen again at the start.
            if self.pending.is_empty() {
                task.loras().into_iter().try_for_each(|lora| self.engine.choose(lora).map(drop))?;
            }
            Ok(task)
        };
        match contained(check) {
            Ok(task) => self.waiting.push_back(Entry {
                task,
                caller,
                since: Instant::now(),
                adapters: Vec::new(),
            }),
            Err(error) => caller.tell(Err(error)),
        }
    }

    fn abort_all(&mut self, why: &str) {
        self.end(|_| true, why);
    }

    /// Frees the work of requests that have been aborted, or whose callers have gone.
    pub fn drop_cancelled(&mut self) {
        self.end(|entry| entry.caller.place.handle.cancelled.is_set(), "the request was aborted");
    }

    fn end(&mut self, is_chosen: impl Fn(&Entry) -> bool, why: &str) {
        let (waiting, kept): (VecDeque<_>, _) = self.waiting.drain(..).partition(&is_chosen);
        self.waiting = kept;
        let running = self.running.extract_if(.., |(entry, _)| is_chosen(entry));
        for entry in running.map(|(entry, _)| entry).chain(waiting) {
            entry.caller.tell(Err(Error::new(ErrorKind::Aborted, why)));
        }
    }

    pub fn pause(&mut self, mode: Pause) {
        self.is_paused = true;
        match mode {
            Pause::Abort => self.abort_all("the request was aborted by a pause"),
            Pause::Retract => self.retract(|_| true),
            Pause::InPlace => {}
        }
    }

    fn retract(&mut self, is_chosen: impl Fn(&Running) -> bool) {
        let chosen = self.running.extract_if(.., |(_, running)| is_chosen(running));
        for entry in chosen.map(|(entry, _)| entry).collect::<Vec<_>>().into_iter().rev() {
            if !entry.task.resumes() {
                entry.caller.memory.running.release();
            }
            self.waiting.push_front(entry);
        }
    }

    pub fn resume(&mut self) {
        self.is_paused = false;
    }

    /// Forgets encoded prompts, unless there is work to do.
    pub fn flush(&self) -> bool {
        let is_idle = self.is_stalled() || self.is_empty();
        if is_idle {
            self.engine.forget_prompts();
        }
        is_idle
    }

    /// Runs one batch, and returns its size.
    pub fn tick(&mut self) -> usize {
        let engine = self.engine.clone();
        let size = self.tick_with(&|batch, lanes| diffusion::evaluate(&engine, batch, lanes));
        drop(engine);
        self.settle();
        size
    }

    fn tick_with(&mut self, evaluate: Evaluate) -> usize {
        self.drop_cancelled();
        if self.is_paused {
            return 0;
        }
        self.admit();
        let size = work::tick(&self.engine, self.running.iter_mut().map(|(_, own)| own), evaluate);
        self.retract(|running| running.is_broken_off());
        for (entry, mut running) in
            self.running.extract_if(.., |(_, running)| running.result().is_some())
        {
            if let Some(result) = running.result().take() {
                drop((running, entry.task));
                entry.caller.tell(result);
            }
        }
        size
    }
}

#[cfg(test)]
mod fairness_tests;
#[cfg(test)]
mod tests;
