//! Which waiting requests start.

use std::time::Duration;

use super::{Entry, Queue};
use crate::engine::ar::BRIEF_CALLS;
use crate::memory::Purpose;
use crate::progress::SILENT;

/// Requests pass one that is waiting for memory, until it has waited this long. Tiny ones always do.
const OVERTAKING: Duration = Duration::from_secs(10);

/// Beyond `max_running_requests`, for brief calls. A smaller one finds a place while larger ones hold theirs.
const EXTRA_PLACES: usize = 4 * BRIEF_CALLS;

impl Queue {
    /// Starts the waiting requests that there is room for.
    pub fn admit(&mut self) {
        if self.is_held() {
            return;
        }
        let mut is_saving_up = false;
        let mut at = 0;
        while self.running.len() < self.most_running + EXTRA_PLACES
            && let Some(entry) = self.waiting.get(at)
        {
            let (reservation, bytes) = (&entry.caller.memory.running, entry.task.bytes());
            let has_place = self.running.len() < self.most_running || self.is_among_briefest(entry);
            let may_pass = || {
                entry.task.brief_size().is_some()
                    || reservation.bytes() > 0.0
                    || reservation.would_be_small(bytes)
            };
            let is_eligible =
                has_place && (!is_saving_up || may_pass()) && !self.awaits_adapters(&entry.task);
            if is_eligible && reservation.try_resize(Purpose::Running, bytes) {
                if let Some(entry) = self.waiting.remove(at) {
                    self.start(entry);
                }
                continue;
            }
            // Holding the others back would not help one that is waiting for a client to read its reply.
            is_saving_up |= is_eligible
                && entry.since.elapsed() > OVERTAKING
                && self.account.fits_after_running(bytes);
            at += 1;
        }
    }

    /// Whether it would go first in the next batch.
    fn is_among_briefest(&self, entry: &Entry) -> bool {
        let Some(size) = entry.task.brief_size() else { return false };
        let running = self.running.iter().filter_map(|(other, _)| other.task.brief_size());
        running.filter(|&other| other <= size).count() < BRIEF_CALLS
    }

    fn start(&mut self, mut entry: Entry) {
        let loras =
            entry.task.loras().into_iter().flat_map(|lora| lora.unwrap_or(&self.status.active));
        entry.adapters = loras.map(|lora| lora.name.clone()).collect();
        let running =
            entry.task.start(self.engine.clone(), SILENT, &entry.caller.place.handle.cancelled);
        self.running.push((entry, running));
    }
}
