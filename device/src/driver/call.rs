//! Calling the driver. cudarc gives the signatures but not the library, as it would load a stub first.

use std::{
    ffi::{CStr, c_char, c_uint},
    mem, ptr,
    sync::OnceLock,
};

use cudarc::driver::sys::CUresult;

use super::Driver;
use crate::{Error, Library, Result};

/// A [`CUresult`] as a number, since a newer driver may have more of them.
pub(crate) type Status = c_uint;
pub(crate) type Untyped = unsafe extern "C" fn();

/// Calls a driver function and gives its [`Status`], or the reason why there is no such function.
macro_rules! status {
    (@inferred $argument:expr) => { _ };
    ($call:ident($($argument:expr),* $(,)?)) => {{
        use $crate::driver::call::{Declared, Untyped, status};
        static FOUND: std::sync::OnceLock<$crate::Result<Untyped>> = std::sync::OnceLock::new();
        let declared: unsafe fn($(status!(@inferred $argument)),*) -> _ = cudarc::driver::sys::$call;
        match Declared::find(declared, stringify!($call), &FOUND) {
            Ok(function) => Ok(function($($argument),*)),
            Err(error) => Err(error),
        }
    }};
}
pub(crate) use status;

/// Calls a driver function and turns its status into a [`Result`].
macro_rules! driver {
    ($call:ident $arguments:tt) => {
        $crate::driver::call::status!($call $arguments)
            .and_then(|status| $crate::driver::call::check(stringify!($call), status))
    };
}
pub(crate) use driver;

/// The type of one of cudarc's wrappers.
pub(crate) trait Declared: Sized {
    /// The type of the function that it wraps.
    type InC;

    /// The driver's function `name`, which is looked up once.
    ///
    /// # Safety
    /// This must be the wrapper of that function, and `found` must serve no other.
    unsafe fn find(self, name: &str, found: &OnceLock<Result<Untyped>>) -> Result<Self::InC> {
        // SAFETY: it is a function, and is not called under this type.
        let function = found.get_or_init(|| unsafe { Driver::get()?.library.function(name) });
        // SAFETY: both are pointers to functions, and the caller vouches for the signature.
        function.as_ref().map(|function| unsafe { mem::transmute_copy(function) }).map_err(Error::clone)
    }
}

macro_rules! declared {
    ($(($($argument:ident),*))*) => {$(
        impl<$($argument),*> Declared for unsafe fn($($argument),*) -> CUresult {
            type InC = unsafe extern "C" fn($($argument),*) -> Status;
        }
    )*};
}
declared!((A)(A, B)(A, B, C)(A, B, C, D)(A, B, C, D, E)(A, B, C, D, E, F)(A, B, C, D, E, F, G));
declared!((A, B, C, D, E, F, G, H, I, J, K, L)(A, B, C, D, E, F, G, H, I, J, K, L, M, N, O));

pub(crate) fn check(call: &'static str, status: Status) -> Result {
    if status == CUresult::CUDA_SUCCESS as Status {
        return Ok(());
    }
    Err(Error::Call { call, reason: describe(&Driver::get()?.library, status) })
}

/// The words of the driver `library` for a failure.
pub(super) fn describe(library: &Library, status: Status) -> String {
    let mut text = ptr::null();
    // SAFETY: this is the signature in cuda.h. The driver leaves `text` null, or points it at a static string.
    let reason = unsafe {
        let function = library
            .function::<unsafe extern "C" fn(Status, *mut *const c_char) -> Status>("cuGetErrorString");
        let is_known = function.is_ok_and(|function| function(status, &mut text) == 0) && !text.is_null();
        if is_known { CStr::from_ptr(text).to_string_lossy() } else { "unknown error".into() }
    };
    format!("{reason} (CUDA error {status})")
}
