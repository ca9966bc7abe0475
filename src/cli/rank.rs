//! `rollflow rank`, which an engine starts for each of its other ranks.

use std::path::Path;
use std::process::ExitCode;

use clap::Args;

use super::launched;
use crate::executor::run_worker;

#[derive(Args)]
pub struct Rank {
    #[arg(value_parser = clap::value_parser!(i32).range(1..))]
    parent: i32,
}

impl Rank {
    pub fn run(self) -> ExitCode {
        // A signal to the whole process group must leave rank 0 the ranks to finish its requests with.
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGXFSZ] {
            // SAFETY: ignoring a signal is always sound.
            unsafe { libc::signal(signal, libc::SIG_IGN) };
        }
        launched::exit_with(self.parent);
        let spec = super::read(Path::new("-")).unwrap_or_default();
        if run_worker(&spec) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }
}
