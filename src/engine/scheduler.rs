//! Which requests run, and which wait. The scheduler deals only in counts and bytes, and never looks
//! inside a request. What goes into each batch is up to `diffusion/batcher.rs` and `llm/batching.rs`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::llm::MAX_SHORT_REQUESTS;
use crate::memory::{MemoryPool, Purpose, Reservation};

/// Requests pass one that is waiting for memory, until it has waited this long. Tiny ones always do.
const MAX_OVERTAKING: Duration = Duration::from_secs(10);

/// Places beyond `max_running_requests`, for short requests and those of a higher priority. There are
/// more than go first in a batch, so that a shorter one finds a place while longer ones hold theirs.
const EXTRA_PLACES: usize = 4 * MAX_SHORT_REQUESTS;

/// All that the scheduler knows of a request.
pub struct Demand {
    /// Empty until the request starts, and then grown to `bytes`.
    pub reservation: Reservation,
    pub bytes: f64,
    pub priority: i64,
    /// Its tokens, if it is over in a few batches.
    pub short_size: Option<usize>,
    /// Whether it keeps its output, and so its memory, when it is preempted.
    pub resumes: bool,
}

struct Entry<R> {
    request: R,
    demand: Demand,
    arrival: Instant,
}

pub struct Scheduler<R> {
    memory: Arc<MemoryPool>,
    max_running: usize,
    waiting: VecDeque<Entry<R>>,
    running: Vec<Entry<R>>,
}

impl<R> Scheduler<R> {
    pub fn new(memory: Arc<MemoryPool>, max_running: usize) -> Self {
        Self { memory, max_running, waiting: VecDeque::new(), running: Vec::new() }
    }

    pub fn add(&mut self, request: R, demand: Demand) {
        let place = self.waiting.partition_point(|entry| entry.demand.priority >= demand.priority);
        self.waiting.insert(place, Entry { request, demand, arrival: Instant::now() });
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn has_running(&self) -> bool {
        !self.running.is_empty()
    }

    pub fn running(&self) -> impl Iterator<Item = &R> {
        self.running.iter().map(|entry| &entry.request)
    }

    pub fn running_mut(&mut self) -> impl Iterator<Item = &mut R> {
        self.running.iter_mut().map(|entry| &mut entry.request)
    }

    /// Admits the waiting requests that have a place and memory, by priority and then by age, and
    /// returns them.
    pub fn admit(&mut self, is_held: impl Fn(&R) -> bool) -> impl Iterator<Item = &mut R> {
        let already_running = self.running.len();
        let lowest_running = self.running.iter().map(|entry| entry.demand.priority).min();
        let mut is_starving = false;
        let mut index = 0;
        while self.running.len() < self.max_running + EXTRA_PLACES
            && let Some(Entry { request, demand, arrival }) = self.waiting.get(index)
        {
            let Demand { reservation, bytes, priority, short_size, .. } = demand;
            let rivals = self.running.iter().filter(|entry| entry.demand.priority >= *priority);
            let has_place = self.running.len() < self.max_running
                || (Some(*priority) > lowest_running && rivals.count() < self.max_running)
                || self.goes_first(*short_size);
            let may_overtake = || {
                short_size.is_some()
                    || reservation.bytes() > 0.0
                    || reservation.would_be_small(*bytes)
            };
            let is_eligible = has_place && (!is_starving || may_overtake()) && !is_held(request);
            if is_eligible && reservation.try_resize(Purpose::Running, *bytes) {
                self.running.extend(self.waiting.remove(index));
                continue;
            }
            // Holding the others back would not help one that waits for a client to read a reply.
            is_starving |= is_eligible
                && arrival.elapsed() > MAX_OVERTAKING
                && self.memory.fits_after_running(*bytes);
            index += 1;
        }
        self.running_mut().skip(already_running)
    }

    /// Whether a request of this size would be among the short ones that lead the next batch.
    fn goes_first(&self, short_size: Option<usize>) -> bool {
        let Some(size) = short_size else { return false };
        let running = self.running.iter().filter_map(|entry| entry.demand.short_size);
        running.filter(|&other| other <= size).count() < MAX_SHORT_REQUESTS
    }

    /// Moves running requests back to the queue, in their order, before all others of their priority.
    pub fn preempt(&mut self, mut is_chosen: impl FnMut(&mut R) -> bool) {
        let chosen: Vec<_> =
            self.running.extract_if(.., |entry| is_chosen(&mut entry.request)).collect();
        for entry in chosen.into_iter().rev() {
            if !entry.demand.resumes {
                entry.demand.reservation.release();
            }
            let priority = entry.demand.priority;
            let place = self.waiting.partition_point(|other| other.demand.priority > priority);
            self.waiting.insert(place, entry);
        }
    }

    /// Takes requests out, whether they run or wait.
    pub fn remove(&mut self, mut is_chosen: impl FnMut(&mut R) -> bool) -> Vec<R> {
        let running = self.running.extract_if(.., |entry| is_chosen(&mut entry.request));
        let mut removed: Vec<R> = running.map(|entry| entry.request).collect();
        for index in (0..self.waiting.len()).rev() {
            if is_chosen(&mut self.waiting[index].request) {
                removed.extend(self.waiting.remove(index).map(|entry| entry.request));
            }
        }
        removed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: f64 = (1 << 30) as f64;

    /// Requests are numbered from 0, and each has its GiB and its short size.
    fn scheduler(max_running: usize, requests: &[(f64, Option<usize>)]) -> Scheduler<usize> {
        let memory = MemoryPool::new(4.0 * GIB);
        let mut scheduler = Scheduler::new(memory.clone(), max_running);
        for (id, &(size, short_size)) in requests.iter().enumerate() {
            let reservation = memory.reservation();
            let bytes = size * GIB;
            scheduler
                .add(id, Demand { reservation, bytes, priority: 0, short_size, resumes: false });
        }
        scheduler
    }

    fn admit(scheduler: &mut Scheduler<usize>) -> Vec<usize> {
        scheduler.admit(|_| false).map(|id| *id).collect()
    }

    #[test]
    fn requests_start_in_order_as_places_come_free() {
        let mut scheduler = scheduler(2, &[(0.1, None); 4]);
        assert_eq!(admit(&mut scheduler), [0, 1]);
        assert!(admit(&mut scheduler).is_empty());
        assert_eq!(scheduler.remove(|id| [1, 2].contains(id)), [1, 2]);
        assert_eq!(admit(&mut scheduler), [3]);
        assert!(!scheduler.has_waiting());
    }

    #[test]
    fn a_request_that_waits_for_memory_is_overtaken_only_for_a_while() {
        let requests = [(2.0, None), (3.0, None), (1.0, None)];
        assert_eq!(admit(&mut scheduler(8, &requests)), [0, 2]);

        let mut scheduler = scheduler(8, &requests);
        scheduler.waiting[1].arrival -= 2 * MAX_OVERTAKING;
        assert_eq!(admit(&mut scheduler), [0]);
        scheduler.remove(|id| *id == 0);
        assert_eq!(admit(&mut scheduler), [1, 2]);
    }

    #[test]
    fn short_requests_have_places_of_their_own() {
        let mut requests = vec![(0.0, None), (0.0, None)];
        requests.extend([(0.0, Some(50)); MAX_SHORT_REQUESTS + 1]);
        requests.push((0.0, Some(5)));
        let expected = [0].into_iter().chain(2..2 + MAX_SHORT_REQUESTS).chain([requests.len() - 1]);
        assert_eq!(admit(&mut scheduler(1, &requests)), expected.collect::<Vec<_>>());
    }

    #[test]
    fn a_higher_priority_starts_first_and_waits_for_no_lower_ones_place() {
        let mut scheduler = scheduler(1, &[(0.1, None); 2]);
        assert_eq!(admit(&mut scheduler), [0]);
        for (id, priority) in [(2, -1), (3, 1), (4, 2)] {
            let reservation = scheduler.memory.reservation();
            let demand =
                Demand { reservation, bytes: 0.0, priority, short_size: None, resumes: false };
            scheduler.add(id, demand);
        }
        for expected in [4, 3, 1, 2] {
            assert_eq!(admit(&mut scheduler), [expected]);
            scheduler.remove(|id| [0, expected].contains(id));
        }
    }

    #[test]
    fn preempted_requests_give_back_their_memory_and_go_first() {
        let mut scheduler = scheduler(2, &[(1.0, None); 3]);
        admit(&mut scheduler);
        scheduler.preempt(|_| true);
        assert_eq!(scheduler.memory.usage().total(), 0);
        assert_eq!(scheduler.admit(|id| *id == 0).map(|id| *id).collect::<Vec<_>>(), [1, 2]);
    }
}
