//! The crate's one error type.

use std::fmt;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. A failed call leaves its object as it was.
///
/// It is `Clone`, so one failure can reach every thread that waited for the same value.
///
/// ```
/// use tensorheap::Error;
///
/// let error = Error::other("the disk is away");
/// assert!(matches!(error, Error::Other(_)));
/// assert_eq!(error.to_string(), "the disk is away");
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Error {
    /// Memory, or a byte budget, is exhausted.
    OutOfMemory(OutOfMemory),
    /// A shape overflows, or does not suit the operation. The text shows the shapes.
    Shape(String),
    /// An argument is outside what the call accepts.
    InvalidArgument(String),
    /// A tensor holds elements of another type than the call needs.
    WrongDType(String),
    /// A tensor is on another device than the call needs.
    WrongDevice(String),
    /// The call needs a tensor whose elements nothing else shows: not shared, mapped from a file, or a broadcast.
    SharedStorage(String),
    /// A file's content is wrong, or beyond the reader's limits.
    #[non_exhaustive]
    Format {
        /// The file, where it has a name.
        path: Option<PathBuf>,
        /// The line, counted from 1, where the format has lines.
        line: Option<u64>,
        /// What is wrong.
        cause: String,
    },
    /// The operating system refused to read or write.
    #[non_exhaustive]
    Io {
        /// The file, where it has a name.
        path: Option<PathBuf>,
        /// The operating system's error.
        source: Arc<io::Error>,
    },
    /// The machine lacks what the call needs, such as a CUDA driver.
    Unavailable(String),
    /// A call to the device's driver failed.
    #[non_exhaustive]
    Driver {
        /// The driver's function.
        call: &'static str,
        /// The driver's error code.
        code: u32,
        /// The driver's name for that code.
        cause: String,
    },
    /// Nothing has this name or id.
    NotFound(String),
    /// The value of this name was evicted, and has no recipe to bring it back.
    Evicted(String),
    /// The call would have waited for work that is waiting for the caller, such as a value that needs itself.
    Cycle,
    /// A recipe or loader panicked, with this message.
    Panicked(String),
    /// An error of the caller's own, from a recipe or loader. See [`Error::other`].
    Other(Arc<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Wraps any error or message, for a recipe or loader to return.
    ///
    /// ```
    /// let parsed = "x".parse::<u32>().map_err(tensorheap::Error::other);
    /// assert!(parsed.is_err());
    /// ```
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Other(error.into().into())
    }

    /// Names the file in a format or I/O error that names none yet.
    #[must_use]
    pub fn in_file(mut self, file: impl Into<PathBuf>) -> Self {
        if let Self::Format { path, .. } | Self::Io { path, .. } = &mut self {
            path.get_or_insert_with(|| file.into());
        }
        self
    }
}

impl Error {
    pub(crate) fn format(line: Option<u64>, cause: impl Into<String>) -> Self {
        Self::Format { path: None, line, cause: cause.into() }
    }

    /// The error for a payload of [`std::panic::catch_unwind`].
    pub(crate) fn panicked(payload: &(dyn std::any::Any + Send)) -> Self {
        let literal = payload.downcast_ref::<&str>().copied();
        let message = literal.or_else(|| payload.downcast_ref::<String>().map(String::as_str));
        Self::Panicked(message.unwrap_or("no message").to_owned())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OutOfMemory(report) => report.fmt(f),
            Self::Shape(cause)
            | Self::InvalidArgument(cause)
            | Self::WrongDType(cause)
            | Self::WrongDevice(cause)
            | Self::SharedStorage(cause)
            | Self::Unavailable(cause) => f.write_str(cause),
            Self::Format { path, line, cause } => match (path, line) {
                (Some(path), Some(line)) => write!(f, "{}:{line}: {cause}", path.display()),
                (Some(path), None) => write!(f, "{}: {cause}", path.display()),
                (None, Some(line)) => write!(f, "line {line}: {cause}"),
                (None, None) => f.write_str(cause),
            },
            Self::Io { path: Some(path), source } => write!(f, "{}: {source}", path.display()),
            Self::Io { path: None, source } => source.fmt(f),
            Self::Driver { call, code, cause } => write!(f, "{call} failed: {cause} (code {code})"),
            Self::NotFound(name) => write!(f, "nothing is named {name:?}"),
            Self::Evicted(name) => write!(f, "{name:?} was evicted and has no recipe"),
            Self::Cycle => f.write_str("the call would wait for work that is waiting for it"),
            Self::Panicked(message) => write!(f, "panicked: {message}"),
            Self::Other(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for Error {
    // A wrapped error's text is already part of ours, so the chain goes on with its source.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Io { source, .. } => source.source(),
            Self::Other(error) => error.source(),
            _ => None,
        }
    }
}

impl From<io::Error> for Error {
    fn from(source: io::Error) -> Self {
        Self::Io { path: None, source: Arc::new(source) }
    }
}

impl From<OutOfMemory> for Error {
    fn from(report: OutOfMemory) -> Self {
        Self::OutOfMemory(report)
    }
}

/// What was asked for, and what stood in the way, when memory ran out. All figures are bytes.
///
/// ```
/// use tensorheap::Error;
///
/// fn could_ever_fit(error: &Error) -> bool {
///     matches!(error, Error::OutOfMemory(report) if report.limit.is_none_or(|limit| report.requested <= limit))
/// }
/// assert!(!could_ever_fit(&Error::Cycle));
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The size of the request that failed.
    pub requested: usize,
    /// In use at the time, where the memory keeps count.
    pub live: Option<usize>,
    /// Free but held for reuse, where the memory has a cache.
    pub cached: Option<usize>,
    /// The largest free block, where the memory can tell.
    pub largest_free: Option<usize>,
    /// The limit or budget, where there is one.
    pub limit: Option<usize>,
    /// Who holds how much of a shared budget.
    pub holders: Vec<(String, usize)>,
    /// The place in a trace, where it was a trace's request.
    pub place: Option<Box<str>>,
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(place) = &self.place {
            write!(f, "{place}: ")?;
        }
        write!(f, "out of memory: {} bytes requested", self.requested)?;
        let figures = [
            (self.live, "live"),
            (self.cached, "cached"),
            (self.largest_free, "in the largest free block"),
            (self.limit, "allowed"),
        ];
        for (bytes, meaning) in figures {
            if let Some(bytes) = bytes {
                write!(f, ", {bytes} {meaning}")?;
            }
        }
        self.holders.iter().try_for_each(|(name, bytes)| write!(f, "; {name} holds {bytes}"))
    }
}

impl std::error::Error for OutOfMemory {}
