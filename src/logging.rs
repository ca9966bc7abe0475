//! The command's log, on standard error. A program that uses the library gets the same `tracing`
//! events through a subscriber of its own.
//!
//! No event may hold a prompt, a key or a URL's path or query.

use std::fmt;
use std::io::{self, Write};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use indicatif::WeakProgressBar;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tracing::field::{Field, Visit};
use tracing::subscriber::Interest;
use tracing::{Event, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::sync::lock;

/// Lines that wait for a slow reader. Later ones are dropped.
const MAX_QUEUED_LINES: usize = 4096;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Error,
    Warning,
    Info,
    Debug,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Text,
    Json,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Settings {
    pub level: Level,
    pub format: Format,
}

static SETTINGS: Mutex<Settings> =
    Mutex::new(Settings { level: Level::Warning, format: Format::Text });

/// The progress bar that is on the terminal, which a line must not run into.
static BAR: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

/// Set once lines go through the writer thread, as a server's do.
static QUEUE: OnceLock<SyncSender<Queued>> = OnceLock::new();

enum Queued {
    Line(String),
    Flush(SyncSender<()>),
}

pub fn install() {
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Printer)).ok();
}

pub fn settings() -> Settings {
    *lock(&SETTINGS)
}

pub fn configure(settings: Settings) {
    *lock(&SETTINGS) = settings;
}

pub fn set_progress_bar(bar: WeakProgressBar) {
    *lock(&BAR) = Some(bar);
}

/// For a server: lines get a timestamp, and a stalled reader can no longer block the process.
pub fn use_writer_thread() {
    let (queue, lines) = mpsc::sync_channel(MAX_QUEUED_LINES);
    let drain = move || {
        for queued in lines {
            match queued {
                Queued::Line(line) => write(&line),
                Queued::Flush(done) => _ = done.send(()),
            }
        }
    };
    if std::thread::Builder::new().name("log".to_owned()).spawn(drain).is_ok() {
        QUEUE.set(queue).ok();
    }
}

/// Waits a little for queued lines to be written.
pub fn flush() {
    let (done, written) = mpsc::sync_channel(1);
    if QUEUE.get().is_some_and(|queue| queue.try_send(Queued::Flush(done)).is_ok()) {
        written.recv_timeout(FLUSH_TIMEOUT).ok();
    }
}

fn write(line: &str) {
    // One call, so that ranks' lines do not mix. If it fails, there is nowhere left to say so.
    let write = || _ = io::stderr().write_all(line.as_bytes());
    let bar = lock(&BAR).as_ref().and_then(WeakProgressBar::upgrade);
    bar.map_or_else(write, |bar| bar.suspend(write));
}

/// Shows control characters as escapes, so that text from a prompt or a file stays on its line
/// and cannot drive the terminal.
pub fn escape_controls(text: &str) -> String {
    let escape =
        |c: char| if c.is_control() { c.escape_default().to_string() } else { c.to_string() };
    text.chars().map(escape).collect()
}

/// The time since `start` as a field, to the millisecond.
pub fn seconds_since(start: Instant) -> f64 {
    start.elapsed().as_millis() as f64 / 1e3
}

fn level_of(metadata: &Metadata) -> Level {
    match *metadata.level() {
        tracing::Level::ERROR => Level::Error,
        tracing::Level::WARN => Level::Warning,
        tracing::Level::INFO => Level::Info,
        _ => Level::Debug,
    }
}

struct Printer;

impl<S: Subscriber> Layer<S> for Printer {
    /// Other crates' events are left out, since they may hold addresses and headers.
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        let is_ours = metadata.target().starts_with("rollflow");
        if is_ours { Interest::sometimes() } else { Interest::never() }
    }

    fn enabled(&self, metadata: &Metadata, _: Context<S>) -> bool {
        level_of(metadata) <= settings().level
    }

    fn on_event(&self, event: &Event, _: Context<S>) {
        let mut record = Record::default();
        event.record(&mut record);
        let level = level_of(event.metadata());
        let time = format!("{:.3}", jiff::Timestamp::now());
        let line = match (settings().format, QUEUE.get()) {
            (Format::Json, _) => record.json(level, &time),
            (Format::Text, Some(_)) => format!("{time} {}", record.text(level)),
            (Format::Text, None) => record.text(level),
        } + "\n";
        match QUEUE.get() {
            Some(queue) => _ = queue.try_send(Queued::Line(line)),
            None => write(&line),
        }
    }
}

#[derive(Default)]
struct Record {
    message: String,
    fields: Map<String, Value>,
}

impl Record {
    fn json(self, level: Level, time: &str) -> String {
        let first =
            [("time", json!(time)), ("level", json!(level)), ("message", json!(self.message))];
        let first = first.into_iter().map(|(name, value)| (name.to_owned(), value));
        Value::Object(first.chain(self.fields).collect()).to_string()
    }

    fn text(&self, level: Level) -> String {
        let is_word = |text: &str| !text.is_empty() && !text.contains([' ', '"', '=']);
        let fields = self.fields.iter().map(|(name, value)| match value.as_str() {
            Some(word) if is_word(word) => format!(" {name}={word}"),
            _ => format!(" {name}={value}"),
        });
        let level = json!(level);
        let level = level.as_str().unwrap_or_default();
        escape_controls(&format!("{level}: {}{}", self.message, fields.collect::<String>()))
    }

    fn add(&mut self, field: &Field, value: impl Into<Value>) {
        self.fields.insert(field.name().to_owned(), value.into());
    }
}

impl Visit for Record {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        match field.name() {
            "message" => self.message = format!("{value:?}"),
            _ => self.add(field, format!("{value:?}")),
        }
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.add(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.add(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.add(field, value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.add(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.add(field, value);
    }
}
