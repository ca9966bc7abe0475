//! Stopping a batch between two layers, when nobody is waiting for it any more.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::sync::lock;

/// Set once a request has been aborted or its caller has left.
#[derive(Clone, Default)]
pub struct CancelFlag(Arc<AtomicBool>);

impl CancelFlag {
    pub fn set(&self) {
        self.0.store(true, Relaxed);
    }

    pub fn is_set(&self) -> bool {
        self.0.load(Relaxed)
    }
}

/// A request's part in a batch.
pub struct BatchMember {
    pub cancelled: CancelFlag,
    /// The request's share of the work, in any unit.
    pub cost: f64,
}

#[derive(Default)]
pub struct Interrupt {
    /// The running batch's members. While this is empty, nothing is interrupted.
    members: Mutex<Vec<BatchMember>>,
    /// Counts the waiting calls that will abort or retract every request.
    stop_guards: AtomicUsize,
    has_stopped: AtomicBool,
}

/// Batches stop at their next layer for as long as this lives.
pub struct StopGuard(Arc<Interrupt>);

impl Interrupt {
    /// Runs a batch, and returns `None` in place of its failure if it was interrupted.
    pub fn run_batch<T, E>(
        &self,
        members: Vec<BatchMember>,
        batch: impl FnOnce() -> Result<T, E>,
    ) -> Option<Result<T, E>> {
        *lock(&self.members) = members;
        let outcome = batch();
        lock(&self.members).clear();
        let has_stopped = self.has_stopped.swap(false, Relaxed);
        (outcome.is_ok() || !has_stopped).then_some(outcome)
    }

    /// Stopping loses the other members' work, so a batch stops only once half of it is cancelled.
    /// Otherwise clients that keep timing out could keep a long batch from ever ending.
    pub fn should_stop(&self) -> bool {
        let members = lock(&self.members);
        let total: f64 = members.iter().map(|member| member.cost).sum();
        let cancelled = members.iter().filter(|member| member.cancelled.is_set());
        let unwanted: f64 = cancelled.map(|member| member.cost).sum();
        if total > 0.0 && (2.0 * unwanted >= total || self.stop_guards.load(Relaxed) > 0) {
            self.has_stopped.store(true, Relaxed);
        }
        self.has_stopped.load(Relaxed)
    }

    pub fn stop_batches(self: &Arc<Self>) -> StopGuard {
        self.stop_guards.fetch_add(1, Relaxed);
        StopGuard(self.clone())
    }
}

impl Drop for StopGuard {
    fn drop(&mut self) {
        self.0.stop_guards.fetch_sub(1, Relaxed);
    }
}
