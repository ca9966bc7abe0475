//! Keeping the pool's threads awake between a decoding step's many short operations.
//!
//! rayon puts a thread to sleep after a few microseconds without work, which is less than a norm takes.
//! Waking it takes longer than that, most of all in a virtual machine.

use std::cell::Cell;
use std::time::{Duration, Instant};

use rayon::Yield;

use crate::Kernels;

const MAX_IDLE: Duration = Duration::from_micros(300);

thread_local! {
    static IS_POLLING: Cell<bool> = const { Cell::new(false) };
}

impl Kernels {
    /// The other threads of the current pool look for work until they have had none for a while.
    pub fn keep_threads_awake(&self) {
        if let (Self::Fast(_), Some(caller)) = (self, rayon::current_thread_index()) {
            rayon::spawn_broadcast(move |thread| {
                // A thread that is polling takes the next step's job too, and must not nest them.
                if thread.index() != caller && !IS_POLLING.replace(true) {
                    poll();
                    IS_POLLING.set(false);
                }
            });
        }
    }
}

fn poll() {
    let mut last_work = Instant::now();
    while last_work.elapsed() < MAX_IDLE {
        match rayon::yield_now() {
            Some(Yield::Executed) => last_work = Instant::now(),
            // Another process, such as the trainer, may want this core.
            _ => std::thread::yield_now(),
        }
    }
}
