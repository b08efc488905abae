//! Admitting answers up to a limit, and bringing each event to the request that waits for it.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use hyper::StatusCode;
use shardstep::models::{Event, Prompt, Statistics};
use tokio::sync::{
    OwnedSemaphorePermit, Semaphore,
    mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
};

use super::refusal::{Outcome, Refusal};
use crate::cli::driver::{ENGINE_STOPPED, Orders, Report};

const FULL: &str = "the queue is full (--max-queue)";

pub struct Queue {
    /// The most answers that run or wait.
    pub capacity: usize,
    room: Arc<Semaphore>,
    orders: Orders,
    board: Board,
}

/// What requests share with the thread that takes the driver's reports.
#[derive(Clone)]
pub struct Board(Arc<Mutex<Postings>>);

struct Postings {
    next_id: usize,
    /// Where the events of each unfinished answer go. An answer's length bounds what can pile up there.
    waiting: HashMap<usize, UnboundedSender<Event>>,
    statistics: Statistics,
    is_warm: bool,
    is_closed: bool,
}

impl Board {
    fn lock(&self) -> MutexGuard<'_, Postings> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn deliver(&self, report: Report) {
        let mut postings = self.lock();
        (postings.statistics, postings.is_warm) = (report.statistics, report.is_warm);
        for event in report.events {
            let (id, is_last) = (event.prompt, event.stop.is_some());
            if let Some(request) = postings.waiting.get(&id) {
                request.send(event).ok();
            }
            if is_last {
                postings.waiting.remove(&id);
            }
        }
    }

    /// Tells every request that no more events will come.
    pub fn close(&self) {
        let mut postings = self.lock();
        postings.is_closed = true;
        postings.waiting.clear();
    }
}

impl Queue {
    pub fn new(orders: Orders, capacity: usize, statistics: Statistics) -> Self {
        let postings =
            Postings { next_id: 0, waiting: HashMap::new(), statistics, is_warm: false, is_closed: false };
        let capacity = capacity.min(i32::MAX as usize);
        Queue {
            capacity,
            room: Arc::new(Semaphore::new(capacity)),
            orders,
            board: Board(Arc::new(postings.into())),
        }
    }

    pub fn board(&self) -> Board {
        self.board.clone()
    }

    pub fn statistics(&self) -> Statistics {
        self.board.lock().statistics
    }

    pub fn is_warm(&self) -> bool {
        self.board.lock().is_warm
    }

    /// The answers of all requests that are not over.
    pub fn admitted(&self) -> usize {
        self.capacity - self.room.available_permits()
    }

    /// Refuses a request before any work is spent on it, if not even one answer has room.
    pub fn check_room(&self) -> Outcome {
        if self.admitted() < self.capacity { Ok(()) } else { Err(Refusal::busy(FULL)) }
    }

    /// Room for so many answers, until it is dropped.
    pub fn reserve(&self, answers: usize) -> Outcome<OwnedSemaphorePermit> {
        if answers > self.capacity {
            let message =
                format!("the request asks for {answers} answers, but the queue holds {}", self.capacity);
            return Err(Refusal::new(StatusCode::BAD_REQUEST, message).param("n"));
        }
        self.room.clone().try_acquire_many_owned(answers as u32).map_err(|_| Refusal::busy(FULL))
    }

    pub fn submit(&self, prompts: Vec<Prompt>) -> Ticket<'_> {
        let ((sender, events), mut postings) = (unbounded_channel(), self.board.lock());
        let ids = postings.next_id..postings.next_id + prompts.len();
        postings.next_id = ids.end;
        if !postings.is_closed {
            postings.waiting.extend(ids.clone().map(|id| (id, sender.clone())));
        }
        self.orders.add(ids.clone().zip(prompts));
        Ticket { queue: self, ids, events }
    }
}

/// A request's answers in the engine. Dropping it cancels those that are unfinished.
pub struct Ticket<'a> {
    queue: &'a Queue,
    ids: Range<usize>,
    events: UnboundedReceiver<Event>,
}

impl Ticket<'_> {
    /// The next event, after the position of its prompt in the request.
    pub async fn next(&mut self) -> Outcome<(usize, Event)> {
        let event = self.events.recv().await.ok_or_else(|| Refusal::internal(ENGINE_STOPPED))?;
        Ok((event.prompt - self.ids.start, event))
    }

    pub fn cancel(&self, index: usize) {
        let id = self.ids.start + index;
        if self.queue.board.lock().waiting.remove(&id).is_some() {
            self.queue.orders.cancel(id);
        }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        (0..self.ids.len()).for_each(|index| self.cancel(index));
    }
}
