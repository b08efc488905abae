//! Pauses between polls.

use std::{
    hint, thread,
    time::{Duration, Instant},
};

/// One wait. Short ones stay fast, and long ones leave the core to others.
pub(crate) struct Backoff {
    start: Instant,
    may_spin: bool,
}

impl Backoff {
    const SPIN: Duration = Duration::from_micros(20);
    const YIELD: Duration = Duration::from_millis(5);
    const LONGEST_SLEEP: Duration = Duration::from_millis(2);

    pub fn new(may_spin: bool) -> Self {
        Backoff { start: Instant::now(), may_spin }
    }

    pub fn waited(&self) -> Duration {
        self.start.elapsed()
    }

    pub fn pause(&self) {
        match self.waited() {
            waited if self.may_spin && waited < Self::SPIN => hint::spin_loop(),
            waited if waited < Self::YIELD => thread::yield_now(),
            waited => thread::sleep((waited / 128).min(Self::LONGEST_SLEEP)),
        }
    }
}
