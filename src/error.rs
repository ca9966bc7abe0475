//! The one error type.

use std::fmt::Display;

use indicatif::HumanBytes;
use rollflow_kernels::OutOfMemory;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, described in one line that names its cause.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A request, option or file is wrong.
    Invalid,
    /// A named file, model or revision does not exist, or may not be read.
    NotFound,
    /// A model or request does not fit in memory.
    TooLarge,
    /// The request's numbers took a result to NaN or infinity.
    Overflow,
    /// The request was ended before it finished.
    Aborted,
    /// The engine is asleep, or takes the other kind of update, or is in the middle of one.
    WrongState,
    /// A disk has no room.
    DiskFull,
    /// A queue is full.
    Busy,
    /// The engine is loading, shutting down or has stopped, or the process is out of descriptors.
    Unavailable,
    /// The input was in order, but the work failed.
    Failed,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the work itself went wrong, after its input was accepted.
    pub(crate) fn is_in_the_work(&self) -> bool {
        use ErrorKind::{DiskFull, Failed, Overflow, Unavailable};
        matches!(self.kind, Failed | Overflow | Unavailable | DiskFull)
    }

    /// Says where the failure happened.
    pub(crate) fn within(self, place: impl Display) -> Self {
        Self::new(self.kind, format!("{place}: {}", self.message))
    }

    /// Of `kind`, unless a GPU ran out of memory.
    pub(crate) fn of_kernels(error: &candle_core::Error, kind: ErrorKind, preface: &str) -> Self {
        if let Some(short @ OutOfMemory { bytes, memory, .. }) = OutOfMemory::behind(error) {
            let size = bytes.map(|bytes| format!(" ({})", HumanBytes(bytes))).unwrap_or_default();
            let (free, total) = (HumanBytes(memory.free), HumanBytes(memory.total));
            return Self::new(
                ErrorKind::TooLarge,
                format!("{short}{size}: {free} of {total} is free"),
            );
        }
        // Printing a backtrace loads the debug tables, which then stay resident through every sleep.
        let text = match error {
            candle_core::Error::WithBacktrace { inner, .. } => inner.to_string(),
            _ => error.to_string(),
        };
        Self::new(kind, format!("{preface}{}", text.lines().next().unwrap_or_default()))
    }

    pub(crate) fn no_threads(cause: impl Display) -> Self {
        Self::new(ErrorKind::Failed, format!("cannot start threads: {cause}"))
    }

    pub(crate) fn io(action: &str, path: &std::path::Path, error: &std::io::Error) -> Self {
        use std::io::ErrorKind as Io;
        let kind = match error.kind() {
            Io::NotFound | Io::PermissionDenied => ErrorKind::NotFound,
            Io::IsADirectory | Io::NotADirectory | Io::InvalidFilename => ErrorKind::Invalid,
            Io::StorageFull | Io::QuotaExceeded | Io::FileTooLarge => ErrorKind::DiskFull,
            // Descriptors and memory come free again, so the same call may succeed later.
            Io::OutOfMemory => ErrorKind::Unavailable,
            _ if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                ErrorKind::Unavailable
            }
            _ => ErrorKind::Failed,
        };
        Self::new(kind, format!("cannot {action} {}: {error}", path.display()))
    }
}

/// Converts candle's errors without making candle a part of the public interface.
pub(crate) trait Computed<T> {
    fn computed(self) -> Result<T>;
}

impl<T> Computed<T> for candle_core::Result<T> {
    fn computed(self) -> Result<T> {
        self.map_err(|error| {
            Error::of_kernels(&error, ErrorKind::Failed, "a tensor operation failed: ")
        })
    }
}

macro_rules! invalid {
    ($($format:tt)*) => {
        $crate::error::Error::new($crate::error::ErrorKind::Invalid, format!($($format)*))
    };
}

macro_rules! failed {
    ($($format:tt)*) => {
        $crate::error::Error::new($crate::error::ErrorKind::Failed, format!($($format)*))
    };
}

macro_rules! wrong_state {
    ($($format:tt)*) => {
        $crate::error::Error::new($crate::error::ErrorKind::WrongState, format!($($format)*))
    };
}

/// Returns an [`ErrorKind::Invalid`] error unless the condition holds.
macro_rules! require {
    ($condition:expr, $($format:tt)*) => {
        match $condition {
            true => {}
            false => return Err($crate::error::invalid!($($format)*)),
        }
    };
}

pub(crate) use {failed, invalid, require, wrong_state};

/// Names things in an error, with no end of them.
pub(crate) fn listed(items: &[impl AsRef<str>]) -> String {
    const MOST: usize = 20;
    let shown = items.iter().take(MOST).map(|item| item.as_ref().escape_debug().to_string());
    let rest = (items.len() > MOST).then(|| format!("and {} more", items.len() - MOST));
    shown.chain(rest).collect::<Vec<_>>().join(", ")
}

/// Reads a typed value from JSON, naming the field that is wrong.
pub(crate) fn from_json<T: serde::de::DeserializeOwned>(value: serde_json::Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| invalid!("{error}"))
}
