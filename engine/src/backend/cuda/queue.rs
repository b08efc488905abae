//! A pool's stream, and the host's knowledge of how far it has come.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    ffi::c_void,
    fmt,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use shardstep_device::{Event, Stream};
use shardstep_launch::Rank;

use super::moves::{MOST_COPIED_BYTES, Moves, RowCopy};
use crate::{backend::executor::Block, error::Result};

/// Numbers a stretch of the stream's work, from 1. An event marks the end of each.
pub(super) type Ticket = u64;

/// The host runs at most this many stretches ahead of the GPU. Each launch of a program starts a new one.
const DEPTH: Ticket = 8;
/// How long the work of a failed job may take to stop.
const GRACE: Duration = Duration::from_secs(10);

pub(super) struct WorkQueue {
    rank: Rc<Rank>,
    stream: Arc<Stream>,
    moves: RefCell<Moves>,
    events: Vec<Event>,
    /// The stretch that new work joins.
    open: Cell<Ticket>,
    /// The latest stretch that is known to have ended.
    ended: Cell<Ticket>,
    /// What the latest stretches are part of, for errors.
    names: RefCell<VecDeque<(Ticket, Rc<str>)>>,
    /// While the work goes to a stream of the user's, the queue's own.
    own: Cell<Option<*mut c_void>>,
}

impl WorkQueue {
    pub fn new(rank: &Rc<Rank>, stream: Arc<Stream>) -> Result<Self> {
        let events = (0..DEPTH).map(|_| Event::new(stream.gpu())).collect::<Result<_, _>>()?;
        let moves = RefCell::new(Moves::new(stream.gpu())?);
        Ok(WorkQueue {
            rank: rank.clone(),
            stream,
            moves,
            events,
            open: Cell::new(1),
            ended: Cell::new(0),
            names: RefCell::default(),
            own: Cell::new(None),
        })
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

    /// Says what the open stretch is part of.
    pub fn name(&self, name: &Rc<str>) {
        let mut names = self.names.borrow_mut();
        names.retain(|(ticket, _)| *ticket > self.ended.get());
        names.push_back((self.now(), Rc::clone(name)));
    }

    /// As `Executor::redirect`.
    ///
    /// # Safety
    /// The same.
    pub unsafe fn redirect(&self, stream: Option<*mut c_void>) -> Result<Option<*mut c_void>> {
        if stream.is_some() {
            self.finish()?;
        } else {
            self.drain();
        }
        let own = self.own.get();
        let Some(target) = stream.or(own) else { return Ok(None) };
        // SAFETY: the caller vouches for the user's stream, and the earlier work has ended.
        let replaced = unsafe { self.stream.redirect(target) };
        self.own.set(stream.map(|_| own.unwrap_or(replaced)));
        Ok(own.map(|_| replaced))
    }

    /// Whether the user may have put work of their own on the stream.
    pub fn is_shared(&self) -> bool {
        self.own.get().is_some()
    }

    /// Enqueues a copy or, if the source address is 0, a small write of `data`.
    ///
    /// # Safety
    /// The rows must lie in `blocks`, which belong to this queue's pool.
    pub unsafe fn transfer(&self, rows: RowCopy, data: &[u8], blocks: &[&Block]) -> Result {
        // SAFETY: the caller vouches for the rows, and blocks are freed in the order of this stream.
        unsafe {
            match rows.bytes.saturating_mul(rows.rows) {
                0 => {}
                1..=MOST_COPIED_BYTES => self.moves.borrow_mut().push(&self.stream, rows, data, blocks)?,
                _ => self.stream()?.copy_rows(rows.from, rows.to, rows.bytes, rows.rows)?,
            }
        }
        // The user's next work must find this on the stream.
        if self.is_shared() { self.stream().map(drop) } else { Ok(()) }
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
            let awaited = fmt::from_fn(|f| match self.unfinished() {
                Some(name) => write!(f, "its GPU, for {name}"),
                None => f.write_str("its GPU"),
            });
            self.rank.wait(awaited, || Ok(self.event(ticket).is_done()?))?;
            self.ended.set(ticket);
        }
        Ok(())
    }

    /// The name of the first stretch that has not ended or, if kernels have given up, of the first that was
    /// not known to have.
    fn unfinished(&self) -> Option<Rc<str>> {
        let names = self.names.borrow();
        let mut pending =
            names.iter().filter(|(ticket, _)| (self.ended.get() + 1..self.now()).contains(ticket));
        let running = pending.clone().find(|(ticket, _)| !self.event(*ticket).is_done().unwrap_or(false));
        running.or_else(|| pending.next()).map(|(_, name)| Rc::clone(name))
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
