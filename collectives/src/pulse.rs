//! Signs of life, which tell a process that is busy from one that is frozen or cut off.
//!
//! Each process beats to the next rank, so the ring costs one message a rank however large the job is.

use std::time::Duration;

use crate::mailbox::Kind;

const BEAT: Duration = Duration::from_millis(250);
/// A busy host may hold up a few beats.
const FEWEST_MISSED: u32 = 8;

/// What a rank has heard of the one before it.
pub(crate) struct Pulse {
    watched: usize,
    /// This rank's own beats since it last heard of that one. Unlike a clock, they stop while the whole job is suspended.
    missed: u32,
    /// Whether that rank has exited, and owes no more beats.
    is_excused: bool,
    /// Whether this rank has said that it exits, and so beats no more.
    #[cfg(feature = "mpi")]
    pub is_mute: bool,
    /// Whether the transport may no longer be used.
    #[cfg(feature = "mpi")]
    pub is_stopped: bool,
}

impl Pulse {
    pub fn new(rank: usize, size: usize) -> Self {
        Pulse {
            watched: (rank + size - 1) % size,
            missed: 0,
            is_excused: false,
            #[cfg(feature = "mpi")]
            is_mute: false,
            #[cfg(feature = "mpi")]
            is_stopped: false,
        }
    }

    pub fn hear(&mut self, sender: usize, kind: Kind) {
        if sender == self.watched {
            self.missed = 0;
            self.is_excused |= kind == Kind::Exited;
        }
    }

    /// The watched rank, if it has been silent for longer than `timeout`.
    pub fn silent(&self, timeout: Duration) -> Option<usize> {
        (self.missed > FEWEST_MISSED && BEAT * self.missed > timeout && !self.is_excused)
            .then_some(self.watched)
    }
}

/// Beats from a thread of its own, until the pulse is stopped.
#[cfg(feature = "mpi")]
pub(crate) fn start(mailbox: crate::Mailbox) -> std::io::Result<()> {
    let beat = move || loop {
        std::thread::sleep(BEAT);
        let mut queues = mailbox.lock();
        if queues.pulse.is_stopped {
            return;
        }
        if !queues.pulse.is_mute {
            let next = (mailbox.rank() + 1) % mailbox.size();
            queues.transport.send(next, crate::mailbox::Message::new(Kind::Alive, "", &[]));
        }
        queues.pulse.missed = queues.pulse.missed.saturating_add(1);
        queues.collect();
        // Asking lets go of the beats that have been delivered.
        queues.transport.undelivered();
    };
    std::thread::Builder::new().name("pulse".into()).spawn(beat).map(drop)
}
