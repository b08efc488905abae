//! One rank's side of one job: sending, waiting with a deadline, and spreading the news of a failure.

use std::{
    cell::{Cell, RefCell},
    hint,
    rc::Rc,
    thread,
    time::{Duration, Instant},
};

use crate::{
    Error, Result,
    mailbox::{Kind, Mailbox, Message},
};

/// How a rank waits.
#[derive(Clone, Copy, Debug)]
pub struct Patience {
    /// How long to wait, or `None` for as long as no rank fails.
    pub timeout: Option<Duration>,
    /// Whether the rank has a core to itself, so that spinning holds nobody up.
    pub may_spin: bool,
}

/// Communication that goes on without the host, and so must be asked how it is doing and told to stop.
pub(crate) trait Watch {
    fn check(&self) -> Result;
    /// Ends all its waits. This does not block, and may be called again.
    fn abort(&self);
}

/// A rank in a running job. Its first error is final: the others are told, and all later calls fail.
pub struct Endpoint {
    pub(crate) mailbox: Mailbox,
    patience: Cell<Patience>,
    error: RefCell<Option<Error>>,
    watched: RefCell<Vec<Rc<dyn Watch>>>,
    /// How this rank told the others that it had ended.
    pub(crate) farewell: RefCell<Option<Message>>,
}

impl Endpoint {
    /// Joins the next job on `mailbox`. The job lasts until [`Endpoint::end`].
    pub fn new(mailbox: Mailbox, patience: Patience) -> Self {
        Endpoint {
            mailbox,
            patience: Cell::new(patience),
            error: RefCell::default(),
            watched: RefCell::default(),
            farewell: RefCell::default(),
        }
    }

    /// This rank's index.
    pub fn rank(&self) -> usize {
        self.mailbox.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.mailbox.size()
    }

    /// How this rank waits.
    pub fn patience(&self) -> &Cell<Patience> {
        &self.patience
    }

    pub(crate) fn watch(&self, watched: Rc<dyn Watch>) {
        self.watched.borrow_mut().push(watched);
    }

    /// Fails if this rank or any other has failed.
    pub fn check(&self) -> Result {
        if let Some(error) = &*self.error.borrow() {
            return Err(error.clone());
        }
        if self.mailbox.collect().has_failure() {
            return Err(self.fail(Error::Aborted));
        }
        self.watched.borrow().iter().try_for_each(|watched| watched.check()).map_err(|error| self.fail(error))
    }

    /// Ends the job for all ranks, and returns this rank's first error.
    pub fn fail(&self, error: Error) -> Error {
        let error = self.error.borrow_mut().get_or_insert(error).clone();
        if error == Error::Aborted || self.mailbox.collect().has_failure() {
            self.say_farewell(Kind::Aborted, "");
        } else {
            self.say_farewell(Kind::Failed, &error.to_string());
        }
        self.watched.borrow().iter().for_each(|watched| watched.abort());
        error
    }

    pub(crate) fn say_farewell(&self, kind: Kind, text: &str) {
        self.farewell.borrow_mut().get_or_insert_with(|| {
            let message = Message::new(kind, text, &[]);
            self.mailbox.send_to_others(&message);
            message
        });
    }

    /// Polls until `poll` gives a value, the job fails or the deadline passes. `awaited` words the timeout.
    pub fn wait<T>(
        &self,
        awaited: impl Fn() -> String,
        mut poll: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let Patience { timeout, may_spin } = self.patience.get();
        let backoff = Backoff::new(may_spin);
        loop {
            // The clock is read first, so that a rank that was itself descheduled looks once more.
            let expired = timeout.filter(|&timeout| backoff.waited() > timeout);
            let polled = poll().map_err(|error| self.fail(error))?;
            // Work that was cut short also looks finished, so the check comes after the poll.
            self.check()?;
            match (polled, expired) {
                (Some(value), _) => return Ok(value),
                (None, None) => backoff.pause(),
                (None, Some(timeout)) => {
                    return Err(self.fail(Error::Timeout { rank: self.rank(), timeout, awaited: awaited() }));
                }
            }
        }
    }

    /// Every rank's `bytes`, in rank order. All ranks must be making the same `call`.
    pub fn all_gather(&self, call: &str, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.check()?;
        self.mailbox.send_to_others(&Message::new(Kind::Data, call, bytes));
        let from = |rank| match rank == self.rank() {
            true => Ok(bytes.to_vec()),
            false => Ok(self.receive(rank, call)?.payload().to_vec()),
        };
        let gathered = (0..self.size()).map(from).collect::<Result<_>>()?;
        self.flush(call)?;
        Ok(gathered)
    }

    pub(crate) fn send(&self, to: usize, message: Message) {
        self.mailbox.lock().transport.send(to, message);
    }

    /// The next message from `sender`, which must belong to `call`.
    pub(crate) fn receive(&self, sender: usize, call: &str) -> Result<Message> {
        let rank = self.rank();
        let poll = || {
            let mut queues = self.mailbox.lock();
            match queues.peek(sender) {
                Some(Kind::Data) => Ok(queues.take(sender)),
                Some(Kind::Done | Kind::Exited) => {
                    Err(Error::Left { rank, absent: sender, call: call.into() })
                }
                // The failure itself ends the wait, once the news of it arrives.
                Some(Kind::Failed | Kind::Aborted) | None => Ok(None),
            }
        };
        let message = self.wait(|| format!("rank {sender} in {call}"), poll)?;
        if message.label() != call.as_bytes() {
            let (call, other_call) = (call.into(), message.text());
            return Err(self.fail(Error::OutOfStep { rank, call, other: sender, other_call }));
        }
        Ok(message)
    }

    /// Waits until this rank's messages no longer depend on it, so that it can go and compute.
    pub(crate) fn flush(&self, call: &str) -> Result {
        let receiver = Cell::new(None);
        let awaited = || format!("rank {} in {call}", receiver.get().unwrap_or_default());
        self.wait(awaited, || {
            receiver.set(self.mailbox.lock().transport.undelivered());
            Ok(receiver.get().is_none().then_some(()))
        })
    }
}

/// Pauses between polls: short waits stay fast, and long ones leave the core to others.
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
