//! What can go wrong with CUDA.

use std::{ffi::CStr, ptr, time::Duration};

use cudarc::driver::sys;

/// The result of a call into CUDA.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// A failure of CUDA or of one of its libraries.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A library or a GPU is absent or too old.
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

/// Calls a driver function and turns its status into a [`Result`].
macro_rules! driver {
    ($call:ident($($argument:expr),* $(,)?)) => {
        $crate::error::check(stringify!($call), cudarc::driver::sys::$call($($argument),*))
    };
}
pub(crate) use driver;

pub(crate) fn check(call: &'static str, status: sys::CUresult) -> Result {
    if status == sys::CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = ptr::null();
    // SAFETY: the driver leaves `text` null, or points it at a static string.
    let reason = unsafe {
        let _ = sys::cuGetErrorString(status, &mut text);
        if text.is_null() { "unknown error".into() } else { CStr::from_ptr(text).to_string_lossy() }
    };
    Err(Error::Call { call, reason: format!("{reason} (CUDA error {})", status as u32) })
}
