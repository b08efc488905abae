//! Pauses between polls.

use std::{hint, thread, time::Duration};

use shardstep_device::Stopwatch;

/// One wait. Short ones stay fast, and long ones leave the core to others.
pub(crate) struct Backoff {
    stopwatch: Stopwatch,
    may_spin: bool,
}

impl Backoff {
    const SPIN: Duration = Duration::from_micros(20);
    const YIELD: Duration = Duration::from_millis(5);
    const LONGEST_SLEEP: Duration = Duration::from_millis(2);

    pub fn new(may_spin: bool) -> Self {
        Backoff { stopwatch: Stopwatch::start(), may_spin }
    }

    /// Leaves out the time for which the process was suspended.
    pub fn waited(&self) -> Duration {
        self.stopwatch.elapsed()
    }

    pub fn pause(&self) {
        match self.waited() {
            waited if self.may_spin && waited < Self::SPIN => hint::spin_loop(),
            waited if waited < Self::YIELD => thread::yield_now(),
            waited => thread::sleep((waited / 128).min(Self::LONGEST_SLEEP)),
        }
    }
}
