//! One rank's side of one job: sending, waiting with a deadline, and spreading the news of a failure.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Duration,
};

use crate::{
    Error, Result,
    backoff::Backoff,
    mailbox::{Kind, Mailbox, Message},
};

/// How a rank waits.
#[derive(Clone, Copy, Debug)]
pub struct Patience {
    /// How long to wait, or `None` for as long as no rank fails.
    pub timeout: Option<Duration>,
    /// How long a process may give no sign of life, whatever the wait.
    pub silence: Duration,
    /// Whether the rank has a core to itself, so that spinning holds nobody up.
    pub may_spin: bool,
}

/// What goes on outside the rank's thread, and so must be asked how it is doing and told to stop.
pub trait Watch {
    /// Fails if the job must end.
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
    /// What the rank's waits are part of.
    context: RefCell<Option<Rc<str>>>,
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
            context: RefCell::default(),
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

    /// Adds `watched` to what every wait checks.
    pub fn watch(&self, watched: Rc<dyn Watch>) {
        self.watched.borrow_mut().push(watched);
    }

    /// Runs `work`. Where a wait in it ends the job, the message says that it was part of `context`.
    pub fn within<T>(&self, context: &Rc<str>, work: impl FnOnce() -> T) -> T {
        let outer = self.context.replace(Some(Rc::clone(context)));
        let value = work();
        self.context.replace(outer);
        value
    }

    /// The error that ended this rank's part in the job, if one has.
    pub fn error(&self) -> Option<Error> {
        self.error.borrow().clone()
    }

    /// Fails if this rank or any other has failed.
    pub fn check(&self) -> Result {
        self.trouble().map_err(|error| self.fail(error))
    }

    fn trouble(&self) -> Result {
        self.error().map_or(Ok(()), Err)?;
        // A rank tells of its failure before it aborts its kernels, so this order finds the cause.
        let watched = self.watched.borrow().iter().try_for_each(|watched| watched.check());
        if let Some((rank, cause)) = self.mailbox.collect().failure() {
            return Err(Error::Failed { rank, cause });
        }
        watched?;
        self.silence().map_or(Ok(()), Err)
    }

    pub(crate) fn is_interrupted(&self) -> bool {
        self.watched.borrow().iter().any(|watched| matches!(watched.check(), Err(Error::Interrupted(_))))
    }

    pub(crate) fn silence(&self) -> Option<Error> {
        let timeout = self.patience.get().silence;
        self.mailbox.lock().pulse.silent(timeout).map(|absent| Error::Silent {
            rank: self.rank(),
            absent,
            timeout,
        })
    }

    /// Ends the job for all ranks, and returns this rank's first error.
    pub fn fail(&self, error: Error) -> Error {
        self.fail_in(error, "")
    }

    fn fail_in(&self, error: Error, awaited: &str) -> Error {
        let error = self.error.borrow_mut().get_or_insert(error).clone();
        if error == Error::Aborted || self.mailbox.collect().failure().is_some() {
            self.say_farewell(Kind::Aborted, "", awaited);
        } else {
            self.say_farewell(Kind::Failed, &error.to_string(), awaited);
        }
        self.watched.borrow().iter().for_each(|watched| watched.abort());
        error
    }

    pub(crate) fn say_farewell(&self, kind: Kind, text: &str, awaited: &str) {
        self.farewell.borrow_mut().get_or_insert_with(|| {
            let message = Message::new(kind, text, awaited.as_bytes());
            self.mailbox.send_to_others(&message);
            message
        });
    }

    fn in_context(&self, words: String) -> String {
        self.context.borrow().iter().fold(words, |words, context| format!("{words}, for {context}"))
    }

    /// Polls until `poll` gives a value, the job fails or the deadline passes. `awaited` words the failure.
    pub fn wait<T>(
        &self,
        awaited: impl Fn() -> String,
        poll: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let value = self.poll(&awaited, poll)?;
        // Work that was cut short also looks finished.
        self.trouble().map_err(|error| self.fail_in(error, &self.in_context(awaited())))?;
        Ok(value)
    }

    /// As [`Endpoint::wait`], but a value counts even if the job has failed meanwhile. So ranks that are all
    /// about to meet one error each get that far, and report it as their own.
    fn poll<T>(
        &self,
        awaited: impl Fn() -> String,
        mut poll: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let Patience { timeout, may_spin, .. } = self.patience.get();
        let (backoff, awaited) = (Backoff::new(may_spin), || self.in_context(awaited()));
        loop {
            // The clock is read first, so that a rank that was itself descheduled looks once more.
            let expired = timeout.filter(|&timeout| backoff.waited() > timeout);
            let trouble = self.trouble();
            let error = match (poll(), trouble, expired) {
                (Ok(Some(value)), ..) => return Ok(value),
                (_, Err(error), _) | (Err(error), ..) => error,
                (.., Some(timeout)) => Error::Timeout { rank: self.rank(), timeout, awaited: awaited() },
                _ => {
                    backoff.pause();
                    continue;
                }
            };
            return Err(self.fail_in(error, &awaited()));
        }
    }

    /// Every rank's `bytes`, in rank order. All ranks must be making the same `call`.
    pub fn all_gather(&self, call: &str, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.enter(call)?;
        self.mailbox.send_to_others(&Message::new(Kind::Data, call, bytes));
        let from = |rank| match rank == self.rank() {
            true => Ok(bytes.to_vec()),
            false => Ok(self.receive(rank, call)?.payload().to_vec()),
        };
        let gathered = (0..self.size()).map(from).collect::<Result<_>>()?;
        self.flush(call)?;
        Ok(gathered)
    }

    /// As [`Endpoint::all_gather`], but only rank 0 gets them.
    pub fn gather(&self, call: &str, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.enter(call)?;
        if self.rank() != 0 {
            self.send(0, Message::new(Kind::Data, call, bytes));
            return self.flush(call).map(|()| Vec::new());
        }
        let others = self.mailbox.others().map(|rank| Ok(self.receive(rank, call)?.payload().to_vec()));
        [Ok(bytes.to_vec())].into_iter().chain(others).collect()
    }

    /// Fails, as a wait in `call` would, if the job has.
    pub(crate) fn enter(&self, call: &str) -> Result {
        self.trouble().map_err(|error| self.fail_in(error, &self.in_context(format!("the others in {call}"))))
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
                    Err(Error::Left { rank, absent: sender, call: self.in_context(call.into()) })
                }
                // The failure itself ends the wait, once the news of it arrives.
                Some(Kind::Failed | Kind::Aborted | Kind::Alive) | None => Ok(None),
            }
        };
        let message = self.poll(|| format!("rank {sender} in {call}"), poll)?;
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
        self.poll(awaited, || {
            receiver.set(self.mailbox.lock().transport.undelivered());
            Ok(receiver.get().is_none().then_some(()))
        })
    }
}
