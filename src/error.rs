//! The one error type.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use indicatif::HumanBytes;
use rollflow_kernels::OutOfMemory;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, described in one line that names its cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    field: Option<String>,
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
        Self { kind, message: message.into(), field: None }
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The field or tensor of the request that is at fault, such as `steps` or `sde.noise_level`.
    pub fn field(&self) -> Option<&str> {
        self.field.as_deref()
    }

    pub(crate) fn for_field(self, field: impl Display) -> Self {
        Self { field: Some(field.to_string()), ..self }
    }

    /// For an error that may already name a more exact field.
    pub(crate) fn or_field(self, field: &str) -> Self {
        if self.field.is_some() { self } else { self.for_field(field) }
    }

    /// Whether the work itself went wrong, after its input was accepted.
    pub(crate) fn is_runtime_failure(&self) -> bool {
        use ErrorKind::{DiskFull, Failed, Overflow, Unavailable};
        matches!(self.kind, Failed | Overflow | Unavailable | DiskFull)
    }

    /// Says where the failure happened.
    pub(crate) fn within(self, place: impl Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    /// Of `kind`, unless a GPU ran out of memory.
    pub(crate) fn from_kernels(error: &candle_core::Error, kind: ErrorKind, preface: &str) -> Self {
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
            Error::from_kernels(&error, ErrorKind::Failed, "a tensor operation failed: ")
        })
    }
}

/// An [`ErrorKind::Invalid`] error, which may start with `field = NAME`.
macro_rules! invalid {
    (field = $field:expr, $($format:tt)*) => {
        $crate::error::invalid!($($format)*).for_field($field)
    };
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
    (field = $field:expr, $condition:expr, $($format:tt)*) => {
        $crate::error::require!($condition, field = $field, $($format)*)
    };
    ($condition:expr, $($format:tt)*) => {
        match $condition {
            true => {}
            false => return Err($crate::error::invalid!($($format)*)),
        }
    };
}

/// [`require`] for a request's field, whose name opens the message.
macro_rules! require_field {
    ($field:expr, $condition:expr, $($format:tt)*) => {
        $crate::error::require!(field = $field, $condition, "{} {}", $field, format_args!($($format)*))
    };
}

pub(crate) use {failed, invalid, require, require_field, wrong_state};

/// Lists names in an error, up to a limit.
pub(crate) fn listed(items: &[impl AsRef<str>]) -> String {
    const MAX_LISTED: usize = 20;
    let shown = items.iter().take(MAX_LISTED).map(|item| item.as_ref().escape_debug().to_string());
    let rest = (items.len() > MAX_LISTED).then(|| format!("and {} more", items.len() - MAX_LISTED));
    shown.chain(rest).collect::<Vec<_>>().join(", ")
}

/// Reads a typed value from JSON, naming the field that is wrong.
pub(crate) fn from_json<T: serde::de::DeserializeOwned>(value: serde_json::Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| match error.path().iter().len() {
        0 => invalid!("{error}"),
        _ => invalid!(field = error.path(), "{error}"),
    })
}

/// Turns a panic into an error. Callers drop what panicked, which shares no mutable state with the rest.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        Err(failed!("a fault in rollflow: {text}"))
    })
}
