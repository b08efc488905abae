//! What can go wrong between ranks.

use std::time::Duration;

/// The result of anything that involves other ranks.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// A failure to start a job or to communicate within it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages explain the fields")]
pub enum Error {
    /// Work was cut short, for a cause that has not reached this rank yet.
    #[error("the job was aborted, because another rank failed")]
    Aborted,
    /// Another rank failed first. The job reports that rank's error, not this one.
    #[error("rank {rank} failed: {cause}")]
    Failed { rank: usize, cause: String },
    /// A signal asked the process to end.
    #[error("the job was interrupted by {0}")]
    Interrupted(&'static str),
    /// A process has given no sign of life.
    #[error(
        "rank {rank} has heard nothing of rank {absent} for {timeout:?}: it is frozen, or its link is down"
    )]
    Silent { rank: usize, absent: usize, timeout: Duration },
    /// A deadline passed.
    #[error("rank {rank} timed out after {timeout:?}, waiting for {awaited}")]
    Timeout { rank: usize, timeout: Duration, awaited: String },
    /// A rank ended while another still needed it.
    #[error("rank {absent} left the job while rank {rank} was waiting for rank {absent} in {call}")]
    Left { rank: usize, absent: usize, call: String },
    /// Two ranks are at different points of the program.
    #[error("the ranks are out of step: rank {rank} is in {call}, but rank {other} is in {other_call}")]
    OutOfStep { rank: usize, call: String, other: usize, other_call: String },
    /// The arguments of a call make no sense.
    #[error("invalid collective: {0}")]
    Invalid(String),
    /// Anything else, in words.
    #[error("{0}")]
    Other(String),
}

impl From<shardstep_device::Error> for Error {
    fn from(error: shardstep_device::Error) -> Self {
        Error::Other(error.to_string())
    }
}
