//! The one error type that users see.

use std::fmt;

/// The result of anything in shardstep that can fail.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// A failure, with a message that names its cause.
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    message: String,
}

impl Error {
    pub(crate) fn new(message: impl fmt::Display) -> Self {
        Error { message: message.to_string() }
    }

    /// A broken invariant of the engine, which no input should cause.
    pub(crate) fn internal(message: impl fmt::Display) -> Self {
        Error::new(format!("internal error in shardstep: {message}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// Prints the message, because a `main` that returns an error shows its `Debug` form.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

impl From<shardstep_launch::Error> for Error {
    fn from(error: shardstep_launch::Error) -> Self {
        Error::new(error)
    }
}
