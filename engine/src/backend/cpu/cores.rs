//! The threads of one executor.

use std::{
    iter,
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use rayon::{ThreadPool, ThreadPoolBuilder, prelude::*};

use crate::error::{Error, Result};

/// Work is counted in multiplications of a matmul. Less than this is done before a thread would wake.
const LEAST_SHARED_WORK: usize = 100_000;

/// The work of one elementwise op on one element.
pub(super) const ELEMENT_WORK: usize = 2;

/// A rank's share of the cores.
pub(super) struct Cores(Option<ThreadPool>);

impl Cores {
    pub fn new(count: usize) -> Result<Self> {
        let builder =
            ThreadPoolBuilder::new().num_threads(count).thread_name(|i| format!("shardstep-cpu-{i}"));
        let pool = (count > 1).then(|| builder.build()).transpose();
        pool.map(Cores).map_err(|error| Error::new(format!("cannot start {count} CPU threads: {error}")))
    }

    fn pool(&self, work: usize) -> Option<&ThreadPool> {
        self.0.as_ref().filter(|_| work >= LEAST_SHARED_WORK)
    }

    /// How many threads will share `work`.
    pub fn threads(&self, work: usize) -> usize {
        self.pool(work).map_or(1, ThreadPool::current_num_threads)
    }

    /// Runs `body` on a thread of the pool if `work` is large, as sharing from there costs far less.
    pub fn enter(&self, work: usize, body: impl FnOnce() -> Result + Send) -> Result {
        match self.pool(work) {
            Some(pool) => pool.install(body),
            None => body(),
        }
    }

    /// Calls `body` on ranges that cover `0..tasks`, which together are `work`.
    pub fn share(&self, tasks: usize, work: usize, body: &(dyn Fn(Range<usize>) -> Result + Sync)) -> Result {
        let Some(pool) = self.pool(work).filter(|_| tasks > 1) else { return body(0..tasks) };
        let (threads, next) = (pool.current_num_threads(), AtomicUsize::new(0));
        // Guided self-scheduling: parts shrink as the tasks run out, so threads of unequal speed end together.
        let end =
            |first: usize| first + (tasks - first).div_ceil(2 * threads).max(tasks.div_ceil(32 * threads));
        let take = || next.fetch_update(Relaxed, Relaxed, |first| (first < tasks).then(|| end(first))).ok();
        let drain = |_| iter::from_fn(take).try_for_each(|first| body(first..end(first).min(tasks)));
        pool.install(|| (0..threads.min(tasks)).into_par_iter().try_for_each(drain))
    }
}
