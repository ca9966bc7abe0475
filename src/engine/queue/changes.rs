//! Changes to the engine, which wait in turn until no request that they would affect is running.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Queue;
use crate::engine::work::{Task, contained};
use crate::engine::{Activation, Change, Edit, Status};
use crate::error::{Error, ErrorKind, Result, wrong_state};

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

    /// Whether the two leave the same adapters, loaded and active, in either order.
    fn is_independent_of(&self, earlier: &Self) -> bool {
        let (Change::Adapters(edit, _), Change::Adapters(other, _)) =
            (&self.change, &earlier.change)
        else {
            return false;
        };
        let mut named = edit.add.iter().map(|adapter| &adapter.metadata.name).chain(&edit.remove);
        let selects = |edit: &Edit| !matches!(edit.activation, Activation::Unchanged);
        let depends_on = |edit: &Edit, other: &Edit| match &edit.activation {
            Activation::Unchanged => false,
            Activation::Only(chosen) => {
                selects(other) || chosen.iter().any(|lora| other.touches(&lora.name))
            }
            Activation::Again(_) => true,
        };
        !named.any(|name| other.touches(name))
            && !depends_on(edit, other)
            && !depends_on(other, edit)
    }
}

impl Queue {
    /// `tell` hears of the outcome once it is certain.
    pub fn change(&mut self, change: Change, accepted: Accepted, patience: Duration, tell: Tell) {
        if self.pending.len() == MOST_PENDING {
            return tell(Err(Error::new(ErrorKind::Busy, "too many changes are waiting")));
        }
        let next = Pending { change, accepted, since: Instant::now(), patience, tell };
        let may_jump = self.pending.iter().all(|earlier| next.is_independent_of(earlier));
        // One that ends or retracts requests does so now, which also frees the changes before it.
        let is_clear = (may_jump || accepted != Accepted::Finish)
            && self.clear_the_way(&next).unwrap_or(false);
        if may_jump && is_clear {
            self.pending.push_front(next);
        } else {
            self.pending.push_back(next);
        }
        self.settle();
    }

    pub(super) fn is_falling_asleep(&self) -> bool {
        self.pending.iter().any(Pending::is_sleep)
    }

    /// Whether waiting requests must go on waiting.
    pub(super) fn is_held(&self) -> bool {
        self.is_paused
            || self.status.obstacle.is_some()
            || self
                .pending
                .iter()
                .take_while(|next| !next.is_sleep())
                .any(|next| !matches!(next.change, Change::Adapters(..)))
    }

    /// Whether a change to adapters that is waiting would alter what this task runs with.
    pub(super) fn awaits_adapters(&self, task: &Task) -> bool {
        self.pending.iter().take_while(|next| !next.is_sleep()).any(|next| {
            let Change::Adapters(edit, _) = &next.change else { return false };
            task.loras().into_iter().any(|wanted| {
                let is_reselected =
                    wanted.is_none() && !matches!(edit.activation, Activation::Unchanged);
                is_reselected
                    || wanted
                        .unwrap_or(&self.status.active)
                        .iter()
                        .any(|lora| edit.touches(&lora.name))
            })
        })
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
        self.drop_cancelled();
        match next.accepted {
            // An engine that runs requests is awake, and one that sleeps runs none.
            _ if matches!(next.change, Change::Wake(_)) => return Ok(true),
            Accepted::Abort if next.is_sleep() => {
                self.abort_all("the request was aborted by a sleep")
            }
            Accepted::Abort => self.abort_all("the request was aborted by an update"),
            Accepted::Finish if !self.is_paused => {}
            Accepted::Finish | Accepted::Restart => self.retract(|_| true),
        }
        if let Change::Adapters(edit, _) = &next.change {
            let mut in_use = self.running.iter().flat_map(|(entry, _)| &entry.adapters);
            return Ok(!in_use.any(|name| edit.touches(name)));
        }
        let drains = next.is_sleep() && next.accepted == Accepted::Finish;
        let allows_init_image =
            !self.waiting.is_empty() && !self.is_paused && self.status.obstacle.is_none();
        Ok(self.running.is_empty() && !(drains && allows_init_image))
    }

    fn apply(&mut self, change: Change) -> Result<()> {
        if matches!(change, Change::Wake(_)) && self.status.asleep.is_empty() {
            return Ok(());
        }
        // Each running request holds the engine, so having it to itself is the proof that none runs.
        let applied = contained(|| match Arc::get_mut(&mut self.engine) {
            Some(engine) => engine.apply(change),
            None => self.engine.apply_to_adapters(change),
        });
        self.status = self.engine.status();
        applied
    }
}
