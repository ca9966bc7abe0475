//! Progress bars and results.

use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{
    HumanBytes, HumanDuration, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle,
};

use crate::error::{Result, failed};
use crate::files;
pub use crate::logging::escape_controls;
use crate::logging::{self, Format};
use crate::progress::{Progress, Unit};
use crate::sync::lock;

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

/// How often a download, a load or a folder's progress is logged where no bar is drawn.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// One bar at a time, drawn only when standard error is a terminal.
#[derive(Default)]
pub struct Bars {
    current: Mutex<Option<Bar>>,
}

struct Bar {
    bar: ProgressBar,
    last_logged: Instant,
}

impl Bars {
    pub fn reporter(&self) -> impl Fn(Progress) + Sync {
        |progress| {
            let mut current = lock(&self.current);
            current.take_if(|shown| shown.bar.prefix() != escape_controls(progress.task));
            let Bar { bar, last_logged } = current.get_or_insert_with(|| Bar::new(&progress));
            bar.set_length(progress.total);
            bar.set_position(progress.done);
            let Progress { task, done, total, unit } = progress;
            let is_due = last_logged.elapsed() >= LOG_INTERVAL;
            if is_due && bar.is_hidden() {
                let amount = match unit {
                    Unit::Bytes => format!("{} of {}", HumanBytes(done), HumanBytes(total)),
                    Unit::Samples => format!("{done} of {total} samples"),
                    Unit::Items => return,
                };
                *last_logged = Instant::now();
                tracing::info!("{task}: {amount}, {} left", HumanDuration(bar.eta()));
            }
        }
    }

    pub fn clear(&self) {
        lock(&self.current).take();
    }
}

impl Bar {
    fn new(progress: &Progress) -> Self {
        let template = match progress.unit {
            Unit::Bytes => {
                "{prefix} {wide_bar} {bytes}/{total_bytes} at {bytes_per_sec}, {eta} left"
            }
            Unit::Items => "{prefix} {wide_bar} {percent}%, {eta} left",
            Unit::Samples => "{prefix} {wide_bar} {pos}/{len} samples, {eta} left",
        };
        let target = match logging::settings().format {
            Format::Text => ProgressDrawTarget::stderr(),
            Format::Json => ProgressDrawTarget::hidden(),
        };
        let style = ProgressStyle::with_template(template).expect("the templates are well formed");
        let bar = ProgressBar::with_draw_target(Some(progress.total), target)
            .with_style(style)
            .with_prefix(escape_controls(progress.task))
            .with_finish(ProgressFinish::AndClear);
        // What a resumed download starts with must not count towards its speed.
        bar.set_position(progress.done);
        bar.reset_eta();
        logging::set_progress_bar(bar.downgrade());
        Self { bar, last_logged: Instant::now() }
    }
}

/// Prints a model's text. Control characters are replaced on a terminal, which would obey them.
pub fn print_text(text: &str) -> Result<()> {
    let is_unsafe = |c: char| c.is_control() && !matches!(c, '\n' | '\t');
    if io::stdout().is_terminal() {
        print(&text.replace(is_unsafe, "\u{fffd}"))
    } else {
        print(text)
    }
}
