//! What can go wrong with CUDA.

use std::time::Duration;

/// The result of a call into CUDA.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// A failure of CUDA or of one of its libraries.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The host has no GPU, or shows this process none. This holds how that is known.
    #[error("{0}")]
    NoGpu(String),
    /// The driver or a library cannot be used, and the user can mend that.
    #[error("{problem}; {remedy}")]
    Unusable {
        /// What is wrong.
        problem: String,
        /// What to do.
        remedy: String,
    },
    /// Something else is absent or too old.
    #[error("{0}")]
    Missing(String),
    /// An allocation did not fit.
    #[error("out of {kind} memory: {wanted} bytes were wanted")]
    OutOfMemory {
        /// Which memory ran out.
        kind: &'static str,
        /// The size of the allocation.
        wanted: usize,
    },
    /// NVRTC refused a source. This holds its log.
    #[error("a CUDA kernel did not compile:\n{0}")]
    Compile(String),
    /// NVRTC was still busy at its deadline.
    #[error(
        "a CUDA kernel was still compiling after {0:?}; SHARDSTEP_COMPILE_TIMEOUT sets that limit, in seconds"
    )]
    CompileTimeout(Duration),
    /// The GPU was still busy at a deadline.
    #[error("the GPU did not finish its work within {0:?}")]
    Timeout(Duration),
    /// Any other failed call.
    #[error("{call} failed: {reason}")]
    Call {
        /// The name of the function.
        call: &'static str,
        /// The library's description of the failure.
        reason: String,
    },
}

impl Error {
    /// This error, with what to do about it.
    pub fn remedied_by(self, remedy: impl Into<String>) -> Error {
        Error::Unusable { problem: self.to_string(), remedy: remedy.into() }
    }
}
