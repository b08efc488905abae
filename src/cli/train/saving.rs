//! When a run writes a checkpoint that nobody asked for, and how long each is kept.

use std::{
    env,
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use super::contents::{Occasion, Saved};

const TIMED_KEPT: usize = 2;
/// Spare checkpoints take at most one part in this many of a run's time.
const SPARE_SHARE: u32 = 30;
/// The speed of writing that is assumed until a checkpoint has shown it.
const BYTES_PER_SECOND: f64 = 5e8;

/// Tells when a checkpoint is due by the clock.
pub struct Timer {
    interval: Duration,
    /// How long the launcher lets a rank live after passing a signal on, if that is known.
    grace: Option<Duration>,
    /// How long a checkpoint takes.
    cost: Duration,
    last_step: Instant,
    last_save: Instant,
    last_kept_save: Instant,
}

impl Timer {
    /// For checkpoints of about `bytes`.
    pub fn new(interval: Duration, bytes: usize) -> Self {
        let (now, cost) = (Instant::now(), Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND));
        Timer { interval, grace: mpirun_grace(), cost, last_step: now, last_save: now, last_kept_save: now }
    }

    /// Is asked after each step.
    pub fn due(&mut self) -> Option<Occasion> {
        let step = std::mem::replace(&mut self.last_step, Instant::now()).elapsed();
        if self.last_kept_save.elapsed() >= self.interval {
            return Some(Occasion::Timed);
        }
        // A GPU may have two steps to finish.
        let has_no_time = self.grace.is_some_and(|grace| 2 * (step + self.cost) > grace);
        (has_no_time && self.last_save.elapsed() >= self.cost * SPARE_SHARE).then_some(Occasion::Spare)
    }

    /// A checkpoint that was begun at `start` is written.
    pub fn saved(&mut self, occasion: Occasion, start: Instant) {
        let now = Instant::now();
        (self.cost, self.last_step, self.last_save) = (now - start, now, now);
        if occasion != Occasion::Spare {
            self.last_kept_save = now;
        }
    }
}

/// Open MPI's `mpirun` follows SIGTERM with SIGKILL, and a rank has no say in when.
fn mpirun_grace() -> Option<Duration> {
    env::var_os("OMPI_COMM_WORLD_SIZE")?;
    let seconds = env::var("OMPI_MCA_odls_base_sigkill_timeout").ok().and_then(|text| text.parse().ok());
    Some(Duration::from_secs(seconds.unwrap_or(1)))
}

/// The steps of the checkpoints to remove from `all`, which are in rising order. The latest is never among them.
pub fn surplus(all: &[Saved], keep: Option<NonZeroUsize>) -> Vec<u64> {
    let most = keep.map_or(usize::MAX, NonZeroUsize::get);
    let is_kept = |at: usize| {
        let later = |occasion| all[at + 1..].iter().filter(|saved| saved.occasion == occasion).count();
        match all[at].occasion {
            Occasion::Asked => keep.is_none() || later(Occasion::Asked) < most,
            Occasion::Timed => {
                later(Occasion::Timed) < TIMED_KEPT.min(most)
                    && (keep.is_none() || later(Occasion::Asked) == 0)
            }
            Occasion::Spare => at + 1 == all.len(),
        }
    };
    (0..all.len()).filter(|&at| !is_kept(at)).map(|at| all[at].step).collect()
}

#[cfg(test)]
mod tests {
    use super::{Occasion::*, *};

    #[test]
    fn checkpoints_by_the_clock_never_push_out_those_that_were_asked_for() {
        let occasions = [Asked, Timed, Spare, Asked, Timed, Timed, Timed, Spare];
        let all = Vec::from_iter((1..).zip(occasions).map(|(step, occasion)| Saved { step, occasion }));
        assert_eq!(surplus(&all, None), [2, 3, 5]);
        assert_eq!(surplus(&all, NonZeroUsize::new(2)), [2, 3, 5]);
        assert_eq!(surplus(&all, NonZeroUsize::new(1)), [1, 2, 3, 5, 6]);
        assert_eq!(surplus(&all[..4], None), [3]);
        assert_eq!(surplus(&all[..4], NonZeroUsize::new(2)), [2, 3]);
    }
}
