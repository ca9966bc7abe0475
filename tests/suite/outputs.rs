//! However a command ends while it writes, it leaves whole files or none.

use std::fs;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Output};

use crate::support::*;

const ROLLOUT: &str = "rollout --prompt a --size 32x32 --steps 1 -o t";

enum Limit {
    FileBytes(u64),
    OpenFiles(u64),
}

fn run_with(mut command: Command, limit: Limit) -> Output {
    let (resource, amount) = match limit {
        Limit::FileBytes(bytes) => (libc::RLIMIT_FSIZE, bytes),
        Limit::OpenFiles(count) => (libc::RLIMIT_NOFILE, count),
    };
    let limit = libc::rlimit { rlim_cur: amount, rlim_max: amount };
    // SAFETY: the child makes one system call, with a whole `rlimit`.
    unsafe {
        command.pre_exec(move || {
            libc::setrlimit(resource, &limit);
            Ok(())
        })
    };
    command.output().unwrap()
}

#[test]
#[cfg(target_os = "linux")]
fn a_signal_during_the_write_leaves_nothing() {
    let shell = Shell::new();
    // With the trajectory written, the command waits for someone to read the sheet.
    assert!(Command::new("mkfifo").arg(shell.path("sheet.png")).status().unwrap().success());
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGKILL] {
        let mut command = shell.command(&format!("{ROLLOUT} --sheet sheet.png --log-level error"));
        // SAFETY: the child makes one system call. A background job would inherit an ignored SIGINT.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGINT, libc::SIG_DFL);
                Ok(())
            })
        };
        let mut child = command.spawn().unwrap();
        let descriptors = format!("/proc/{}/fd", child.id());
        let is_output = |entry: fs::DirEntry| {
            fs::read_link(entry.path()).is_ok_and(|file| file.starts_with(shell.path("")))
                && fs::metadata(entry.path()).is_ok_and(|file| file.len() > 0)
        };
        while !fs::read_dir(&descriptors).unwrap().flatten().any(is_output) {
            assert!(child.try_wait().unwrap().is_none(), "it ended before it wrote");
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        // SAFETY: it takes no pointer.
        unsafe { libc::kill(child.id() as libc::pid_t, signal) };
        assert_eq!(child.wait().unwrap().signal(), Some(signal));
        assert_eq!(shell.files(), ["sheet.png"]);
    }
}

#[test]
fn a_file_size_limit_is_an_error_that_keeps_the_old_file() {
    let shell = Shell::new();
    fs::write(shell.path("t"), "before").unwrap();
    assert_fails(run_with(shell.command(ROLLOUT), Limit::FileBytes(1000)), 1, "cannot write t");
    assert_eq!(shell.files(), ["t"]);
    assert_eq!(fs::read_to_string(shell.path("t")).unwrap(), "before");
}

#[test]
#[cfg(target_os = "linux")]
fn there_may_be_more_outputs_than_open_files_and_a_full_disk_takes_them_back() {
    let shell = Shell::new();
    let generate = || {
        let command = shell.command("generate a -n 40 --size 8x8 --steps 1 -o a.png");
        run_with(command, Limit::OpenFiles(24))
    };
    std::os::unix::fs::symlink("/dev/full", shell.path("a-39.png")).unwrap();
    assert_fails(generate(), 1, "No space left");
    assert_eq!(shell.files(), ["a-39.png"]);
    fs::remove_file(shell.path("a-39.png")).unwrap();
    succeeded(generate());
    assert_eq!(shell.files().len(), 40);
}
