//! A request that a server's engine has accepted, and the ways that it ends early.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::diffusion::MemoryPlan;
use super::registry::Registration;
use super::request::{EngineRequest, RunningRequest};
use super::scheduler::Scheduler;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{MemoryPool, Purpose, Reservation};
use crate::request::RequestOutput;

/// A request's two reservations in the memory pool, which its route and the engine both hold.
#[derive(Clone)]
pub struct RequestMemory {
    pub input: Reservation,
    /// Empty until the request starts.
    pub(super) running: Reservation,
}

impl RequestMemory {
    pub fn new(pool: &Arc<MemoryPool>) -> Self {
        Self { input: pool.reservation(), running: pool.reservation() }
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
    pub reply: oneshot::Sender<Result<RequestOutput>>,
    pub registration: Registration,
    pub memory: RequestMemory,
}

impl Caller {
    /// The place in the queue is given up first, so that whoever hears of the end finds it free.
    pub fn reply(self, result: Result<RequestOutput>) {
        drop((self.registration, self.memory));
        self.reply.send(result).ok();
    }
}

pub struct ActiveRequest {
    pub request: EngineRequest,
    pub plan: MemoryPlan,
    /// `None` while it waits.
    pub running: Option<RunningRequest>,
    /// The adapters that it started with.
    pub adapters: Vec<String>,
    pub caller: Caller,
}

impl ActiveRequest {
    pub fn finish(self, result: Result<RequestOutput>) {
        drop((self.running, self.request));
        self.caller.reply(result);
    }
}

impl Scheduler<ActiveRequest> {
    pub fn abort_all(&mut self, why: &str) {
        self.abort(|_| true, why);
    }

    /// Frees the work of requests that have been aborted, or whose callers have gone.
    pub fn drop_cancelled(&mut self) {
        let why = "the request was aborted";
        self.abort(|active| active.caller.registration.handle.cancelled.is_set(), why);
    }

    fn abort(&mut self, is_chosen: impl Fn(&ActiveRequest) -> bool, why: &str) {
        for active in self.remove(|active| is_chosen(active)) {
            active.finish(Err(Error::new(ErrorKind::Aborted, why)));
        }
    }

    /// Frees the work of running requests. They start again later, and come to the same bits.
    pub fn retract(&mut self, is_chosen: impl Fn(&RunningRequest) -> bool) {
        self.preempt(|active| {
            let is_retracted = active.running.take_if(|running| is_chosen(running)).is_some();
            active.caller.registration.handle.set_running(!is_retracted);
            is_retracted
        });
    }
}
