//! A pool's stream, and the host's knowledge of how far it has come.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use shardstep_device::{Event, Stream};
use shardstep_launch::Rank;

use super::moves::{MOST_COPIED_BYTES, Move, Moves};
use crate::{Result, executor::Block};

/// Numbers a stretch of the stream's work, from 1. An event marks the end of each.
pub(super) type Ticket = u64;

/// The host runs at most this many stretches ahead of the GPU. Each launch of a program starts a new one.
const DEPTH: Ticket = 8;
/// How long the work of a failed job may take to stop.
const GRACE: Duration = Duration::from_secs(10);

pub(super) struct Queue {
    rank: Rc<Rank>,
    stream: Arc<Stream>,
    moves: RefCell<Moves>,
    events: Vec<Event>,
    /// The stretch that new work joins.
    open: Cell<Ticket>,
    /// The latest stretch that is known to have ended.
    ended: Cell<Ticket>,
}

impl Queue {
    pub fn new(rank: &Rc<Rank>, stream: Arc<Stream>) -> Result<Self> {
        let events = (0..DEPTH).map(|_| Event::new(stream.gpu())).collect::<Result<_, _>>()?;
        let moves = RefCell::new(Moves::new(stream.gpu())?);
        Ok(Queue { rank: rank.clone(), stream, moves, events, open: Cell::new(1), ended: Cell::new(0) })
    }

    /// The ticket that covers the work enqueued so far.
    pub fn now(&self) -> Ticket {
        self.open.get()
    }

    /// The stream, for work that follows all earlier work.
    pub fn stream(&self) -> Result<&Stream> {
        self.moves.borrow_mut().flush(&self.stream)?;
        Ok(&self.stream)
    }

    /// Enqueues a copy or, if the source address is 0, a small write of `data`.
    ///
    /// # Safety
    /// The rows must lie in `blocks`, which belong to this queue's pool.
    pub unsafe fn transfer(&self, rows: Move, data: &[u8], blocks: &[&Block]) -> Result {
        // SAFETY: the caller vouches for the rows, and blocks are freed in the order of this stream.
        unsafe {
            match rows.bytes.saturating_mul(rows.rows) {
                0 => Ok(()),
                1..=MOST_COPIED_BYTES => self.moves.borrow_mut().push(&self.stream, rows, data, blocks),
                _ => Ok(self.stream()?.copy_rows(rows.from, rows.to, rows.bytes, rows.rows)?),
            }
        }
    }

    /// Ends the open stretch, so that waiting for it does not mean waiting for what comes next.
    pub fn mark(&self) -> Result {
        let (stream, ticket) = (self.stream()?, self.now());
        self.wait(ticket.saturating_sub(DEPTH))?;
        stream.record(self.event(ticket))?;
        self.open.set(ticket + 1);
        Ok(())
    }

    /// Waits until the stretch `ticket` has ended.
    pub fn wait(&self, ticket: Ticket) -> Result {
        if ticket == self.now() {
            self.mark()?;
        }
        if ticket > self.ended.get() {
            self.rank.wait("its GPU", || Ok(self.event(ticket).is_done()?))?;
            self.ended.set(ticket);
        }
        Ok(())
    }

    /// Waits for all work.
    pub fn finish(&self) -> Result {
        self.wait(self.now())
    }

    /// Waits for all the work on another stream.
    pub fn finish_other(&self, stream: &Stream) -> Result {
        Ok(self.rank.wait("its GPU", || Ok(stream.is_idle()?))?)
    }

    /// Waits for all work, also after a failure, and tells whether it has ended.
    pub fn drain(&self) -> bool {
        self.finish().is_ok() || self.stream.finish(GRACE).is_ok()
    }

    fn event(&self, ticket: Ticket) -> &Event {
        &self.events[(ticket % DEPTH) as usize]
    }
}
