//! Changes to the engine, which wait in turn until no request is running.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Queue;
use crate::engine::work::contained;
use crate::engine::{Change, Status};
use crate::error::{Error, ErrorKind, Result, failed, wrong_state};

const MOST_PENDING: usize = 64;

/// What becomes of accepted requests when the engine is to change. Paused ones always start again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Accepted {
    /// Those that are running finish first; before a sleep, all do.
    Finish,
    Abort,
    /// They start again afterwards.
    Restart,
}

pub(super) struct Pending {
    change: Change,
    accepted: Accepted,
    since: Instant,
    patience: Duration,
    tell: Tell,
}

type Tell = Box<dyn FnOnce(Result<Status>)>;

impl Pending {
    fn is_sleep(&self) -> bool {
        matches!(self.change, Change::Sleep { .. })
    }
}

impl Queue {
    /// `tell` hears of the outcome once it is certain.
    pub fn change(&mut self, change: Change, accepted: Accepted, patience: Duration, tell: Tell) {
        if self.pending.len() == MOST_PENDING {
            return tell(Err(Error::new(ErrorKind::Busy, "too many changes are waiting")));
        }
        self.pending.push_back(Pending { change, accepted, since: Instant::now(), patience, tell });
        self.settle();
    }

    pub(super) fn is_falling_asleep(&self) -> bool {
        self.pending.iter().any(Pending::is_sleep)
    }

    /// Whether waiting requests must go on waiting.
    pub(super) fn is_held(&self) -> bool {
        self.is_paused
            || self.status.obstacle.is_some()
            || self.pending.front().is_some_and(|next| !next.is_sleep())
    }

    /// Makes every change whose turn has come, and ends those that have waited too long.
    pub(super) fn settle(&mut self) {
        while let Some(next) = self.pending.pop_front() {
            let outcome = match self.clear_the_way(&next) {
                Ok(false) if next.since.elapsed() < next.patience => {
                    return self.pending.push_front(next);
                }
                Ok(false) => Err(wrong_state!(
                    "nothing was changed: requests were still under way after weight_update_timeout, {} s; \
                     pause them, or pass abort_all_requests",
                    next.patience.as_secs_f64()
                )),
                Ok(true) => self.apply(next.change),
                Err(error) => Err(error),
            };
            (next.tell)(outcome.map(|()| self.status.clone()));
        }
    }

    /// Returns whether the change can be made now.
    fn clear_the_way(&mut self, next: &Pending) -> Result<bool> {
        self.engine.allows(&next.change)?;
        match next.accepted {
            // An engine that runs requests is awake, and one that sleeps runs none.
            _ if matches!(next.change, Change::Wake(_)) => return Ok(true),
            Accepted::Abort if next.is_sleep() => {
                self.abort(None, "the request was aborted by a sleep")
            }
            Accepted::Abort => self.abort(None, "the request was aborted by an update"),
            Accepted::Finish if !self.is_paused => {}
            Accepted::Finish | Accepted::Restart => self.retract(),
        }
        let drains = next.is_sleep() && next.accepted == Accepted::Finish;
        let can_start =
            !self.waiting.is_empty() && !self.is_paused && self.status.obstacle.is_none();
        Ok(self.running.is_empty() && !(drains && can_start))
    }

    fn apply(&mut self, change: Change) -> Result<()> {
        if matches!(change, Change::Wake(_)) && self.status.asleep.is_empty() {
            return Ok(());
        }
        // Each running request holds the engine, so this is the proof that none does.
        let engine =
            Arc::get_mut(&mut self.engine).ok_or_else(|| failed!("the engine is in use"))?;
        let applied = contained(|| engine.apply(change));
        self.status = engine.status();
        applied
    }
}
