//! The requests that an engine has accepted: which wait, which run, and how they end early.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use serde::Deserialize;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::Engine;
use super::diffusion::{self, Evaluate, Order, Outcome, Running, Task};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Limits, Room};
use crate::progress::SILENT;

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

struct Entry<'a> {
    task: Rc<Task<'a>>,
    caller: Caller,
    since: Instant,
}

pub struct Queue<'a> {
    engine: &'a Engine,
    limits: Limits,
    most_running: usize,
    waiting: VecDeque<Entry<'a>>,
    running: Vec<(Entry<'a>, Running<'a>)>,
    is_paused: bool,
}

impl<'a> Queue<'a> {
    pub fn new(engine: &'a Engine, limits: Limits, most_running: usize) -> Self {
        Self {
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

    pub fn accept(&mut self, order: Order<'a>, caller: Caller) {
        let room = Room { limits: self.limits, ..Room::new(&self.engine.kernels) };
        match diffusion::contained(|| Task::new(self.engine.pipeline.as_ref(), room, order)) {
            Ok(task) => {
                self.waiting.push_back(Entry { task: Rc::new(task), caller, since: Instant::now() })
            }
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
            Pause::Retract => {
                self.running.drain(..).rev().for_each(|(entry, _)| self.waiting.push_front(entry))
            }
            Pause::InPlace => {}
        }
    }

    pub fn resume(&mut self) {
        self.is_paused = false;
    }

    /// Forgets encoded prompts, unless there is work to do.
    pub fn flush(&self) -> bool {
        let is_idle = self.is_paused || self.is_empty();
        if is_idle {
            self.engine.prompts().clear();
        }
        is_idle
    }

    /// Runs one batch, and returns its size.
    pub fn tick(&mut self) -> usize {
        let engine = self.engine;
        self.tick_with(&|batch, lanes| diffusion::evaluate(engine, batch, lanes))
    }

    fn tick_with(&mut self, evaluate: Evaluate) -> usize {
        self.end(|entry| entry.caller.reply.is_closed(), "the caller has gone");
        if self.is_paused {
            return 0;
        }
        self.admit();
        let size = diffusion::tick(self.running.iter_mut().map(|(_, own)| own).collect(), evaluate);
        for (entry, own) in self.running.extract_if(.., |(_, own)| own.result.is_some()) {
            if let Some(result) = own.result {
                entry.caller.tell(result);
            }
        }
        size
    }

    /// Starts the waiting requests that there is room for.
    pub fn admit(&mut self) {
        let mut used: f64 = self.running.iter().map(|(entry, _)| entry.task.bytes()).sum();
        let mut at = 0;
        while !self.is_paused
            && self.running.len() < self.most_running
            && let Some(entry) = self.waiting.get(at)
        {
            if self.running.is_empty() || used + entry.task.bytes() <= self.limits.budget_bytes {
                used += entry.task.bytes();
                let running = Running::start(self.engine, entry.task.clone(), SILENT);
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
