//! The one error type that users see.

use std::fmt;

/// The result of anything in shardstep that can fail.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// A failure, with a message that names its cause.
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    message: String,
    out_of_range: Option<Box<OutOfRange>>,
}

/// A size that the data gave, and that lay outside the range which was stated for it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutOfRange {
    /// That of the [`Size`](crate::Size).
    pub name: String,
    /// What the data gave.
    pub value: i64,
    /// The end of the range that it passed.
    pub bound: usize,
}

impl Error {
    /// The cause, if it is a size that the data gave. The call has then updated nothing, and the job can go on.
    pub fn out_of_range(&self) -> Option<&OutOfRange> {
        self.out_of_range.as_deref()
    }

    pub(crate) fn of_size(step: &str, cause: OutOfRange) -> Self {
        let OutOfRange { name, value, bound } = &cause;
        let side = if *value > *bound as i64 { "above its bound" } else { "below its minimum" };
        let message = format!("{step}: the data makes the size `{name}` {value}, {side} of {bound}");
        Error { message, out_of_range: Some(Box::new(cause)) }
    }

    /// An error with this message, for a layer or an optimizer of your own.
    pub fn new(message: impl fmt::Display) -> Self {
        Error { message: message.to_string(), out_of_range: None }
    }

    /// For a kernel that has met a bad `index`, and has reported the `fault` at this position among its program's.
    pub(crate) fn of_index(index: i64, faults: &[String], fault: usize) -> Self {
        match faults.get(fault) {
            Some(message) => Error::new(format!("the index {index} {message}")),
            None => Error::internal(format!("a kernel reported the unknown fault {fault}")),
        }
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

#[doc(hidden)]
impl From<shardstep_launch::Error> for Error {
    fn from(error: shardstep_launch::Error) -> Self {
        Error::new(error)
    }
}
