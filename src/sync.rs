//! Locks that outlast a panic.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A request that panics fails alone, so the others go on using what it had locked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
