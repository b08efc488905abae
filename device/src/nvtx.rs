//! Ranges that NVIDIA's profilers show around a thread's work.

use std::{env, fmt::Display, marker::PhantomData, sync::LazyLock};

/// A named range, which ends when it is dropped.
pub struct Range(PhantomData<*const ()>);

impl Range {
    /// Starts a range, if a profiler is attached. Otherwise the name is not even formatted.
    pub fn new(name: impl Display) -> Option<Range> {
        static IS_PROFILED: LazyLock<bool> = LazyLock::new(|| env::var_os("NVTX_INJECTION64_PATH").is_some());
        IS_PROFILED.then(|| {
            let name = name.to_string().replace('\0', " ");
            ::nvtx::range_push!("{name}");
            Range(PhantomData)
        })
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        ::nvtx::range_pop!();
    }
}
