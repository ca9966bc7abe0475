//! The server's pool of memory that requests reserve from.
//!
//! Memory is reserved before it is allocated. A reservation is shared by everything that still works
//! for its request, and is released with the last of those, so a client that leaves frees nothing early.

use std::sync::{Arc, Mutex};

use super::within_limit;
use crate::error::{Error, ErrorKind, Result};
use crate::sync::lock;

/// Inputs, running requests and unread replies may together take this many budgets. The excess lets
/// requests queue while running ones fill the budget.
const TOTAL_BUDGETS: f64 = 1.25;

/// Reservations up to this size have a separate allowance, so that a full server still takes an
/// abort or a short prompt.
const SMALL_BYTES: f64 = (256 << 10) as f64;
const SMALL_BUDGETS: f64 = 1.0 / 16.0;

/// What a reservation is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Bodies, what is parsed from them, and requests that wait.
    Input,
    /// What parsing, decoding or tokenizing takes while it lasts.
    Scratch,
    /// What a request holds from its start until its reply has been encoded.
    Running,
    /// A reply that its client has yet to read.
    Reply,
}

/// Reserved bytes by purpose. They are integers, so releasing everything leaves exactly zero.
#[derive(Clone, Copy, Default)]
pub struct PoolUsage {
    pub input: u64,
    pub scratch: u64,
    pub running: u64,
    pub replies: u64,
    pub small: u64,
}

impl PoolUsage {
    pub fn total(&self) -> u64 {
        self.input + self.scratch + self.running + self.replies + self.small
    }

    /// `None` is the allowance for small reservations.
    fn counter(&mut self, purpose: Option<Purpose>) -> &mut u64 {
        match purpose {
            Some(Purpose::Input) => &mut self.input,
            Some(Purpose::Scratch) => &mut self.scratch,
            Some(Purpose::Running) => &mut self.running,
            Some(Purpose::Reply) => &mut self.replies,
            None => &mut self.small,
        }
    }
}

pub struct MemoryPool {
    budget: f64,
    usage: Mutex<PoolUsage>,
    /// Bytes that have been used since the allocators last gave back what they keep for reuse.
    bytes_since_trim: Mutex<f64>,
}

impl MemoryPool {
    pub fn new(budget: f64) -> Arc<Self> {
        Arc::new(Self { budget, usage: Mutex::default(), bytes_since_trim: Mutex::default() })
    }

    pub fn usage(&self) -> PoolUsage {
        *lock(&self.usage)
    }

    /// The reservation is empty until it is resized.
    pub fn reservation(self: &Arc<Self>) -> Reservation {
        Reservation(Arc::new(ReservationInner { pool: self.clone(), entry: Mutex::default() }))
    }

    /// Counts memory that some work has used. Returns true each time that the allocators may be
    /// keeping a quarter of the budget, so a server with a large budget seldom pays for a trim.
    pub fn should_trim_after(&self, bytes: f64) -> bool {
        let mut bytes_since_trim = lock(&self.bytes_since_trim);
        let is_due = *bytes_since_trim + bytes > self.budget / 4.0;
        *bytes_since_trim = if is_due { 0.0 } else { *bytes_since_trim + bytes };
        is_due
    }

    /// Refuses what could never fit, even on an idle server.
    pub fn check(&self, bytes: f64) -> Result<()> {
        within_limit("bytes to hold", bytes.ceil(), "memory_budget_bytes", self.budget)
    }

    /// New work would only add to replies that nobody reads.
    pub fn check_replies(&self) -> Result<()> {
        if self.usage().replies as f64 > self.budget {
            let message =
                "replies that are not being read fill memory_budget_bytes; try again later";
            return Err(Error::new(ErrorKind::Busy, message));
        }
        Ok(())
    }

    /// Whether a request of this size could start if no other were running.
    pub fn fits_after_running(&self, bytes: f64) -> bool {
        self.fits(PoolUsage { running: 0, scratch: 0, ..self.usage() }, Purpose::Running, bytes)
    }

    fn fits(&self, mut others: PoolUsage, purpose: Purpose, bytes: f64) -> bool {
        // Inputs are freed only by processing them, so they must never block the first piece of work.
        // Nor may that work's scratch memory block the parsed input that it produces.
        let is_work = matches!(purpose, Purpose::Scratch | Purpose::Running);
        let is_first = is_work && others.scratch + others.running + others.replies == 0;
        let exempt = others.small + if purpose == Purpose::Input { others.scratch } else { 0 };
        let total = (others.total() - exempt) as f64 + bytes;
        let same_purpose = *others.counter(Some(purpose)) as f64 + bytes;
        is_first || (same_purpose <= self.budget && total <= TOTAL_BUDGETS * self.budget)
    }

    fn fits_as_small(&self, others: PoolUsage, bytes: f64) -> bool {
        bytes <= SMALL_BYTES && others.small as f64 + bytes <= SMALL_BUDGETS * self.budget
    }
}

/// Memory that is held for one purpose. Its clones are the same reservation.
#[derive(Clone)]
pub struct Reservation(Arc<ReservationInner>);

struct ReservationInner {
    pool: Arc<MemoryPool>,
    entry: Mutex<Entry>,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    counter: Option<Purpose>,
    bytes: u64,
}

impl Reservation {
    pub fn bytes(&self) -> f64 {
        lock(&self.0.entry).bytes as f64
    }

    /// Fails with a 413 if it could never fit, and a 429 if it does not now. Shrinking never fails.
    pub fn resize(&self, purpose: Purpose, bytes: f64) -> Result<()> {
        self.0.pool.check(bytes)?;
        if self.try_resize(purpose, bytes) {
            return Ok(());
        }
        let message = "other requests fill memory_budget_bytes; try again later";
        Err(Error::new(ErrorKind::Busy, message))
    }

    /// Adds to a reservation for input.
    pub fn grow(&self, bytes: f64) -> Result<()> {
        self.resize(Purpose::Input, self.bytes() + bytes)
    }

    /// Records memory that is already there, and so cannot be refused.
    pub fn record(&self, purpose: Purpose, bytes: f64) {
        self.set(purpose, bytes, true);
    }

    pub fn release(&self) {
        self.try_resize(Purpose::Input, 0.0);
    }

    /// Returns whether there was room. If not, nothing has changed.
    pub fn try_resize(&self, purpose: Purpose, bytes: f64) -> bool {
        self.set(purpose, bytes, bytes <= self.bytes())
    }

    fn set(&self, purpose: Purpose, bytes: f64, is_forced: bool) -> bool {
        let ReservationInner { pool, entry } = &*self.0;
        let mut entry = lock(entry);
        let mut usage = lock(&pool.usage);
        let mut others = *usage;
        *others.counter(entry.counter) -= entry.bytes;
        let counter = if pool.fits_as_small(others, bytes) {
            None
        } else if is_forced || pool.fits(others, purpose, bytes) {
            Some(purpose)
        } else {
            return false;
        };
        *entry = Entry { counter, bytes: bytes.ceil() as u64 };
        *others.counter(counter) += entry.bytes;
        *usage = others;
        true
    }

    /// Whether [`try_resize`](Self::try_resize) would take it from the allowance for small reservations.
    pub fn would_be_small(&self, bytes: f64) -> bool {
        self.0.pool.fits_as_small(self.0.pool.usage(), bytes)
    }
}

impl Drop for ReservationInner {
    fn drop(&mut self) {
        let entry = *lock(&self.entry);
        *lock(&self.pool.usage).counter(entry.counter) -= entry.bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: f64 = (1 << 20) as f64;

    #[test]
    fn memory_is_held_until_the_last_holder_lets_go() {
        let pool = MemoryPool::new(100.0 * MIB);
        let client = pool.reservation();
        let other = pool.reservation();
        client.grow(80.0 * MIB).unwrap();
        let work = client.clone();
        drop(client);
        assert_eq!(other.grow(30.0 * MIB).unwrap_err().kind(), ErrorKind::Busy);
        assert_eq!(other.grow(101.0 * MIB).unwrap_err().kind(), ErrorKind::TooLarge);
        drop(work);
        other.grow(30.0 * MIB).unwrap();
        drop(other);
        assert_eq!(pool.usage().total(), 0);
    }

    #[test]
    fn waiting_inputs_keep_out_neither_the_first_request_nor_a_small_one() {
        let pool = MemoryPool::new(100.0 * MIB);
        let [inputs, first, second, small] = [(); 4].map(|()| pool.reservation());
        inputs.grow(100.0 * MIB).unwrap();
        assert!(first.try_resize(Purpose::Running, 90.0 * MIB));
        assert!(!second.try_resize(Purpose::Running, MIB));
        assert!(small.try_resize(Purpose::Running, 1e5));
        // An unread reply still holds the next request back.
        assert!(first.try_resize(Purpose::Reply, 50.0 * MIB));
        assert!(!second.try_resize(Purpose::Running, MIB) && !pool.fits_after_running(MIB));
        pool.check_replies().unwrap();
        first.record(Purpose::Reply, 101.0 * MIB);
        assert_eq!(pool.check_replies().unwrap_err().kind(), ErrorKind::Busy);
        drop(first);
        assert!(second.try_resize(Purpose::Running, MIB));
    }
}
