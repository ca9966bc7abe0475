//! Deferring the signals that end a process, while a file has a temporary name.

use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use crate::sync::lock;

const FATAL_SIGNALS: [libc::c_int; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];

static RECEIVED: AtomicI32 = AtomicI32::new(0);

extern "C" fn receive(signal: libc::c_int) {
    RECEIVED.store(signal, SeqCst);
}

/// A signal that would end the process during `work` does so afterwards. Blocking it would not do,
/// since another thread would take it. A signal that the program handles or ignores is left alone.
pub fn with_signals_deferred<T>(work: impl FnOnce() -> T) -> T {
    static HANDLERS: Mutex<()> = Mutex::new(());
    let _handlers = lock(&HANDLERS);
    let deferred: Vec<_> = FATAL_SIGNALS.into_iter().filter(|&signal| is_default(signal)).collect();
    let handle_with = |handler: libc::sighandler_t| {
        for &signal in &deferred {
            // SAFETY: the handler is the default, or one that only stores to an atomic.
            unsafe { libc::signal(signal, handler) };
        }
    };
    handle_with(receive as *const () as libc::sighandler_t);
    let result = work();
    handle_with(libc::SIG_DFL);
    if let signal @ 1.. = RECEIVED.swap(0, SeqCst) {
        // SAFETY: it takes no pointer.
        unsafe { libc::raise(signal) };
    }
    result
}

fn is_default(signal: libc::c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_DFL
    }
}
