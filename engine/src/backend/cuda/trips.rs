//! How the host learns whether a loop that it drives has another trip.

use std::sync::atomic::{AtomicU32, Ordering};

use shardstep_device::{Address, Gpu, HostMemory};

use super::queue::WorkQueue;
use crate::{
    error::Result,
    ir::{
        program::control::LoopTest,
        size::{Symbol, is_from_data},
    },
};

/// A word of host memory, in which the latest loop test has left its answer. No copy is needed to read it, which
/// could queue behind a kernel of another thread that waits for this rank.
pub(super) struct Verdict(HostMemory);

impl Verdict {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Verdict(HostMemory::new(gpu, size_of::<u32>())?))
    }

    pub fn address(&self) -> Address {
        self.0.address()
    }

    fn read(&self) -> bool {
        // SAFETY: the memory holds an aligned word, which the host uses only as an atomic.
        unsafe { AtomicU32::from_ptr(self.0.as_ptr().cast()) }.load(Ordering::Acquire) != 0
    }
}

/// The host's view of the sizes in one run of a program.
pub(super) struct Trips<'a> {
    symbols: &'a [Symbol],
    /// The caller's sizes, and the counters of the loops that the host drives.
    sizes: Vec<i64>,
}

impl<'a> Trips<'a> {
    pub fn new(symbols: &'a [Symbol], given: &[i64]) -> Self {
        let mut sizes = given.to_vec();
        sizes.resize(symbols.len(), 0);
        Trips { symbols, sizes }
    }

    /// The length of the loop of `test`, or its bound if only the device knows it.
    pub fn most(&self, test: &LoopTest) -> i64 {
        match is_from_data(&test.length, self.symbols) {
            true => test.length.bound() as i64,
            false => test.length.eval(&|var| self.sizes[var.id]),
        }
    }

    /// Whether `test`, the last work in `queue`, starts a trip. This waits for the GPU only if counting cannot tell.
    pub fn starts(&mut self, test: &LoopTest, queue: &WorkQueue, verdict: &Verdict) -> Result<bool> {
        let Some(trip) = test.next_trip(self.sizes[test.counter], self.most(test)) else { return Ok(false) };
        self.sizes[test.counter] = trip;
        if test.condition.is_some() || is_from_data(&test.length, self.symbols) {
            return queue.finish().map(|()| verdict.read());
        }
        // This keeps the host from running far ahead, to where the driver would block it without a deadline.
        queue.mark().map(|()| true)
    }
}
