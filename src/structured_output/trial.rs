//! Compiling a new grammar in a process of its own first, with a limit on its time and memory.
//!
//! llguidance's budgets miss some of its work, and a short grammar can keep it busy for minutes and
//! take gigabytes. A thread cannot be stopped, but a process can.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use llguidance::toktrie::{ApproximateTokEnv, TokEnv};
use regex::Regex;

use super::compiler::{new_factory, start_matcher};
use crate::error::{Error, Result, require_field};
use crate::memory;

const MAX_CPU_SECONDS: u8 = 1;
const MAX_MEBIBYTES: u64 = 128;

/// For a process that gets no CPU time.
const DEADLINE: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The exit code for too much memory. Too much time ends the process with a signal.
const OVER_LIMIT: u8 = 3;

static EXECUTABLE: OnceLock<PathBuf> = OnceLock::new();

/// Says that this program has the command `try-grammar`. In any other, grammars get no trial.
pub fn enable_trials() {
    // Linux's link still leads to this program after an upgrade has replaced its file.
    let link = PathBuf::from("/proc/self/exe");
    if let Some(path) = link.exists().then_some(link).or_else(|| std::env::current_exe().ok()) {
        EXECUTABLE.get_or_init(|| path);
    }
}

/// Refuses a grammar that costs too much. Any other fault is left for the real compilation to name.
pub(super) fn check_cost(field: &str, lark: &str) -> Result<()> {
    let Some(executable) = EXECUTABLE.get() else { return Ok(()) };
    let mut command = Command::new(executable);
    command.arg("try-grammar").stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    let status = command.spawn().and_then(|mut child| {
        // If it ends before it has read this, its status says why.
        child.stdin.take().map(|mut input| input.write_all(lark.as_bytes()));
        child.wait()
    });
    let status = status.map_err(|error| Error::io("start", executable, &error))?;
    require_field!(
        field,
        status.code().is_some_and(|code| code != i32::from(OVER_LIMIT)),
        "is too complex: a grammar must compile within {MAX_CPU_SECONDS} s of CPU time and {MAX_MEBIBYTES} MiB"
    );
    Ok(())
}

/// The trial's process. Its vocabulary is the single bytes, which take no time to index.
pub fn run_trial() -> ExitCode {
    for (resource, limit) in [(libc::RLIMIT_CORE, 0), (libc::RLIMIT_CPU, MAX_CPU_SECONDS.into())] {
        // SAFETY: the pointer is to a whole struct.
        unsafe { libc::setrlimit(resource, &libc::rlimit { rlim_cur: limit, rlim_max: limit }) };
    }
    let (finished, finishing) = mpsc::channel();
    std::thread::spawn(move || finished.send(compile_input()));
    let start = Instant::now();
    while let Err(mpsc::RecvTimeoutError::Timeout) = finishing.recv_timeout(POLL_INTERVAL) {
        if memory::resident() > Some(MAX_MEBIBYTES << 20) || start.elapsed() > DEADLINE {
            return ExitCode::from(OVER_LIMIT);
        }
    }
    ExitCode::SUCCESS
}

fn compile_input() -> Option<()> {
    let lark = std::io::read_to_string(std::io::stdin()).ok()?;
    // Any special token of this vocabulary will do for the model's.
    let lark = Regex::new(r"<\[[0-9]+\]>").ok()?.replace_all(&lark, "<[256]>");
    // Made anew from its trie, it forces no tokenization, like a model's.
    let trie = ApproximateTokEnv::single_byte_env().tok_trie().clone();
    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let factory = new_factory(&environment).ok()?;
    start_matcher(&factory, "grammar", &lark).map(drop).ok()
}
