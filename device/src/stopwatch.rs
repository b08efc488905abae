//! The clock of deadlines, which stands still while the process is suspended.

use std::{
    cell::Cell,
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::{Duration, Instant},
};

/// How long a polling wait has run.
///
/// No clock of the system stops for Ctrl-Z, `scontrol suspend` or a frozen container. But a wait that runs reads
/// its clock often, so of the time between two readings at most 50 ms count.
pub struct Stopwatch {
    last_read: Cell<Instant>,
    elapsed: Cell<Duration>,
}

impl Stopwatch {
    /// What a suspension counts as.
    const LONGEST_GAP: Duration = Duration::from_millis(50);
    /// A pause between two readings that counts in full.
    pub const TICK: Duration = Duration::from_millis(20);

    /// A stopwatch at zero.
    pub fn start() -> Stopwatch {
        Stopwatch { last_read: Cell::new(Instant::now()), elapsed: Cell::default() }
    }

    /// The time that has counted so far.
    pub fn elapsed(&self) -> Duration {
        let now = Instant::now();
        let gap = now - self.last_read.replace(now);
        self.elapsed.update(|elapsed| elapsed + gap.min(Self::LONGEST_GAP));
        self.elapsed.get()
    }

    /// As [`Receiver::recv_timeout`], until this has counted to `timeout`.
    pub fn receive<T>(&self, receiver: &Receiver<T>, timeout: Duration) -> Result<T, RecvTimeoutError> {
        loop {
            match receiver.recv_timeout(Self::TICK) {
                Err(RecvTimeoutError::Timeout) if self.elapsed() < timeout => {}
                result => return result,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::mpsc::channel, thread};

    use super::*;

    #[test]
    fn only_the_time_of_a_wait_that_runs_counts() {
        let stopwatch = Stopwatch::start();
        thread::sleep(4 * Stopwatch::LONGEST_GAP);
        assert_eq!(stopwatch.elapsed(), Stopwatch::LONGEST_GAP);
        let (start, (_sender, receiver)) = (Instant::now(), channel::<()>());
        assert_eq!(stopwatch.receive(&receiver, 4 * Stopwatch::LONGEST_GAP), Err(RecvTimeoutError::Timeout));
        assert!(start.elapsed() > 2 * Stopwatch::LONGEST_GAP);
    }
}
