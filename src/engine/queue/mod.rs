//! The requests that an engine has accepted: which wait, which run, and how they end early.

mod changes;

use std::collections::VecDeque;

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Deserialize;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::diffusion::{self, Evaluate};
use super::work::{self, Order, Outcome, Running, Task, contained};
use super::{Engine, Status};
use crate::error::{Error, ErrorKind, Result, wrong_state};
use crate::memory::{Limits, Room};
use crate::progress::SILENT;
pub use changes::Accepted;
use changes::Pending;

/// Small requests pass one that is waiting for memory, until it has waited this long.
const OVERTAKING: Duration = Duration::from_secs(10);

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

pub struct Caller {
    /// Closed when the caller has gone.
    pub reply: oneshot::Sender<Result<Outcome>>,
    pub place: OwnedSemaphorePermit,
}

impl Caller {
    /// The place is given up first, so that whoever hears of the end finds it free.
    fn tell(self, result: Result<Outcome>) {
        drop(self.place);
        self.reply.send(result).ok();
    }
}

struct Entry {
    task: Task<'static>,
    caller: Caller,
    since: Instant,
}

pub struct Queue {
    engine: Arc<Engine>,
    limits: Limits,
    most_running: usize,
    waiting: VecDeque<Entry>,
    running: Vec<(Entry, Running<'static>)>,
    is_paused: bool,
    pending: VecDeque<Pending>,
    status: Status,
}

impl Queue {
    pub fn new(engine: Arc<Engine>, limits: Limits, most_running: usize) -> Self {
        Self {
            status: engine.status(),
            pending: VecDeque::new(),
            engine,
            limits,
            most_running,
            waiting: VecDeque::new(),
            running: Vec::new(),
            is_paused: false,
        }
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// Whether there are requests, but nothing to do for them until a call arrives.
    pub fn is_stalled(&self) -> bool {
        self.is_paused || self.status.obstacle.is_some()
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    pub fn accept(&mut self, order: Order<'static>, caller: Caller) {
        let room = Room { limits: self.limits, ..self.engine.room() };
        let check = || {
            self.engine.check_ready()?;
            if self.is_falling_asleep() {
                return Err(wrong_state!("the engine is falling asleep; wake it first"));
            }
            let task = Task::new(&self.engine.model, room, order)?;
            // A change that is waiting may bring the adapter. They are chosen again at the start.
            if self.pending.is_empty() {
                self.engine.choose(task.lora())?;
            }
            Ok(task)
        };
        match contained(check) {
            Ok(task) => self.waiting.push_back(Entry { task, caller, since: Instant::now() }),
            Err(error) => caller.tell(Err(error)),
        }
    }

    /// Ends the requests that have this id, or all.
    pub fn abort(&mut self, id: Option<&str>, why: &str) {
        self.end(|entry| id.is_none_or(|id| entry.task.id() == id), why);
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
            Pause::Abort => self.abort(None, "the request was aborted by a pause"),
            Pause::Retract => self.retract(),
            Pause::InPlace => {}
        }
    }

    fn retract(&mut self) {
        self.running.drain(..).rev().for_each(|(entry, _)| self.waiting.push_front(entry));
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
        self.end(|entry| entry.caller.reply.is_closed(), "the caller has gone");
        if self.is_paused {
            return 0;
        }
        self.admit();
        let size = work::tick(&self.engine, self.running.iter_mut().map(|(_, own)| own), evaluate);
        for (entry, mut own) in self.running.extract_if(.., |(_, own)| own.result().is_some()) {
            if let Some(result) = own.result().take() {
                entry.caller.tell(result);
            }
        }
        size
    }

    /// Starts the waiting requests that there is room for.
    pub fn admit(&mut self) {
        let mut used: f64 = self.running.iter().map(|(entry, _)| entry.task.bytes()).sum();
        let mut at = 0;
        while !self.is_held()
            && self.running.len() < self.most_running
            && let Some(entry) = self.waiting.get(at)
        {
            if self.running.is_empty() || used + entry.task.bytes() <= self.limits.budget_bytes {
                used += entry.task.bytes();
                let running = entry.task.start(self.engine.clone(), SILENT);
                self.running.extend(self.waiting.remove(at).map(|entry| (entry, running)));
            } else if entry.since.elapsed() < OVERTAKING {
                at += 1;
            } else {
                break;
            }
        }
    }
}

#[cfg(test)]
mod tests;
