//! A server that belongs to another program, as the Python package's `Engine` starts one.

use std::os::unix::process::parent_id;
use std::path::Path;
use std::time::Duration;

use serde_json::{Map, Value};

use crate::error::{Result, from_json};
use crate::files;

/// The launcher's options. They come on standard input, where other users cannot see the key.
pub fn keywords() -> Result<Map<String, Value>> {
    from_json(files::parse_json(&files::decode_text(&super::read(Path::new("-"))?)?)?)
}

/// Polls for the launcher's end. Linux's death signal follows the thread that started us, not its process, and a pipe
/// would be held open by the launcher's forks.
pub fn exit_with(launcher: libc::pid_t) {
    // Either may be a wrapper's parent, or already dead: an unreaped process still takes signals.
    let parent = parent_id();
    std::thread::spawn(move || {
        // SAFETY: signal 0 only asks whether the process exists.
        while parent_id() == parent && unsafe { libc::kill(launcher, 0) } == 0 {
            std::thread::sleep(Duration::from_millis(200));
        }
        // SAFETY: it takes no pointer, and runs no exit handler beside the engine's threads.
        unsafe { libc::_exit(1) }
    });
}
