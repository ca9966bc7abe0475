//! Progress bars, log lines and results.

use std::io::{self, Write};
use std::path::Path;
use std::sync::Mutex;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::error::{Result, failed};
use crate::files;
use crate::progress::{Progress, Unit};
use crate::sync::lock;

/// Shows control characters as escapes, so that text from a prompt or a file stays on its line
/// and cannot drive the terminal.
pub fn plain(text: &str) -> String {
    let escape =
        |c: char| if c.is_control() { c.escape_default().to_string() } else { c.to_string() };
    text.chars().map(escape).collect()
}

pub fn log(level: &str, message: &str) {
    // If standard error is closed, there is nowhere left to say so.
    writeln!(io::stderr(), "{level}: {}", plain(message)).ok();
}

/// Prints a result. A reader that has gone, such as `head`, is no failure.
pub fn print(text: &str) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(failed!("cannot write to standard output: {error}"))
        }
        _ => Ok(()),
    }
}

/// Prints the files that were written. A stream is left out, as it may be standard output itself.
pub fn print_paths(paths: &[impl AsRef<Path>]) -> Result<()> {
    let mut written = paths.iter().map(AsRef::as_ref).filter(|path| !files::is_stream(path));
    written.try_for_each(|path| print(&path.display().to_string()))
}

/// One bar at a time, drawn only when standard error is a terminal.
#[derive(Default)]
pub struct Bars {
    current: Mutex<Option<ProgressBar>>,
}

impl Bars {
    pub fn reporter(&self) -> impl Fn(Progress) + Sync {
        |progress| {
            let mut current = lock(&self.current);
            current.take_if(|bar| bar.prefix() != plain(progress.task));
            let bar = current.get_or_insert_with(|| new_bar(&progress));
            bar.set_length(progress.total);
            bar.set_position(progress.done);
        }
    }

    pub fn clear(&self) {
        lock(&self.current).take();
    }
}

fn new_bar(progress: &Progress) -> ProgressBar {
    let template = match progress.unit {
        Unit::Bytes => "{prefix} {wide_bar} {bytes}/{total_bytes} at {bytes_per_sec}",
        Unit::Items => "{prefix} {wide_bar} {percent}%, {eta} left",
    };
    let style = ProgressStyle::with_template(template).expect("the templates are well formed");
    ProgressBar::new(progress.total)
        .with_style(style)
        .with_prefix(plain(progress.task))
        .with_finish(ProgressFinish::AndClear)
}

/// A model's text, which on a terminal may not steer it.
pub fn print_text(text: &str) -> Result<()> {
    let is_unsafe = |own: char| own.is_control() && !matches!(own, '\n' | '\t');
    print(&if std::io::IsTerminal::is_terminal(&std::io::stdout()) {
        text.replace(is_unsafe, "\u{fffd}")
    } else {
        text.to_owned()
    })
}
