//! A server's one account of the memory that requests hold.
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

/// Reservations up to this size have an allowance of their own, so that a full server still takes an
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

/// Bytes by their use. They are whole numbers, so releasing everything leaves exactly zero.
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
    fn column(&mut self, usage: Option<Purpose>) -> &mut u64 {
        match usage {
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
    balance: Mutex<PoolUsage>,
    /// Bytes that have been used since the allocators last gave back what they keep for reuse.
    churn: Mutex<f64>,
}

impl MemoryPool {
    pub fn new(budget: f64) -> Arc<Self> {
        Arc::new(Self { budget, balance: Mutex::default(), churn: Mutex::default() })
    }

    pub fn usage(&self) -> PoolUsage {
        *lock(&self.balance)
    }

    /// It holds nothing until it is resized.
    pub fn reservation(self: &Arc<Self>) -> Reservation {
        Reservation(Arc::new(Claim { account: self.clone(), entry: Mutex::default() }))
    }

    /// Counts memory that some work has used. Returns true each time that the allocators may be
    /// keeping a quarter of the budget, so a roomy server hardly ever pays for emptying them.
    pub fn should_trim_after(&self, bytes: f64) -> bool {
        let mut churn = lock(&self.churn);
        let is_due = *churn + bytes > self.budget / 4.0;
        *churn = if is_due { 0.0 } else { *churn + bytes };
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

    fn fits(&self, mut others: PoolUsage, usage: Purpose, bytes: f64) -> bool {
        // Inputs are freed only by working on them, so they must not keep out the first piece of work,
        // nor may its scratch keep out what it makes of them.
        let is_work = matches!(usage, Purpose::Scratch | Purpose::Running);
        let is_first = is_work && others.scratch + others.running + others.replies == 0;
        let excused = others.small + if usage == Purpose::Input { others.scratch } else { 0 };
        let total = (others.total() - excused) as f64 + bytes;
        let same_usage = *others.column(Some(usage)) as f64 + bytes;
        is_first || (same_usage <= self.budget && total <= TOTAL_BUDGETS * self.budget)
    }

    fn fits_as_small(&self, others: PoolUsage, bytes: f64) -> bool {
        bytes <= SMALL_BYTES && others.small as f64 + bytes <= SMALL_BUDGETS * self.budget
    }
}

/// Memory that is held for one purpose. Its clones are the same reservation.
#[derive(Clone)]
pub struct Reservation(Arc<Claim>);

struct Claim {
    account: Arc<MemoryPool>,
    entry: Mutex<Entry>,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    column: Option<Purpose>,
    bytes: u64,
}

impl Reservation {
    pub fn bytes(&self) -> f64 {
        lock(&self.0.entry).bytes as f64
    }

    /// Fails with a 413 if it could never fit, and a 429 if it does not now. Shrinking never fails.
    pub fn resize(&self, usage: Purpose, bytes: f64) -> Result<()> {
        self.0.account.check(bytes)?;
        if self.try_resize(usage, bytes) {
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
    pub fn record(&self, usage: Purpose, bytes: f64) {
        self.place(usage, bytes, true);
    }

    pub fn release(&self) {
        self.try_resize(Purpose::Input, 0.0);
    }

    /// Returns whether there was room. If not, nothing has changed.
    pub fn try_resize(&self, usage: Purpose, bytes: f64) -> bool {
        self.place(usage, bytes, bytes <= self.bytes())
    }

    fn place(&self, usage: Purpose, bytes: f64, is_forced: bool) -> bool {
        let Claim { account, entry } = &*self.0;
        let mut entry = lock(entry);
        let mut balance = lock(&account.balance);
        let mut others = *balance;
        *others.column(entry.column) -= entry.bytes;
        let column = if account.fits_as_small(others, bytes) {
            None
        } else if is_forced || account.fits(others, usage, bytes) {
            Some(usage)
        } else {
            return false;
        };
        *entry = Entry { column, bytes: bytes.ceil() as u64 };
        *others.column(column) += entry.bytes;
        *balance = others;
        true
    }

    /// Whether [`try_resize`](Self::try_resize) would take it from the allowance for small reservations.
    pub fn would_be_small(&self, bytes: f64) -> bool {
        self.0.account.fits_as_small(self.0.account.usage(), bytes)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let entry = *lock(&self.entry);
        *lock(&self.account.balance).column(entry.column) -= entry.bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: f64 = (1 << 20) as f64;

    #[test]
    fn memory_is_held_until_the_last_holder_lets_go() {
        let account = MemoryPool::new(100.0 * MIB);
        let (client, other) = (account.reservation(), account.reservation());
        client.grow(80.0 * MIB).unwrap();
        let work = client.clone();
        drop(client);
        assert_eq!(other.grow(30.0 * MIB).unwrap_err().kind(), ErrorKind::Busy);
        assert_eq!(other.grow(101.0 * MIB).unwrap_err().kind(), ErrorKind::TooLarge);
        drop(work);
        other.grow(30.0 * MIB).unwrap();
        drop(other);
        assert_eq!(account.usage().total(), 0);
    }

    #[test]
    fn waiting_inputs_keep_out_neither_the_first_request_nor_a_small_one() {
        let account = MemoryPool::new(100.0 * MIB);
        let [inputs, first, second, small] = [(); 4].map(|()| account.reservation());
        inputs.grow(100.0 * MIB).unwrap();
        assert!(first.try_resize(Purpose::Running, 90.0 * MIB));
        assert!(!second.try_resize(Purpose::Running, MIB));
        assert!(small.try_resize(Purpose::Running, 1e5));
        // An unread reply still holds the next request back.
        assert!(first.try_resize(Purpose::Reply, 50.0 * MIB));
        assert!(!second.try_resize(Purpose::Running, MIB) && !account.fits_after_running(MIB));
        account.check_replies().unwrap();
        first.record(Purpose::Reply, 101.0 * MIB);
        assert_eq!(account.check_replies().unwrap_err().kind(), ErrorKind::Busy);
        drop(first);
        assert!(second.try_resize(Purpose::Running, MIB));
    }
}
