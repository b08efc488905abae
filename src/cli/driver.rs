//! The loop that steps the engine on every rank, for `generate`, `chat` and `serve`.
//!
//! A command's front end runs on other threads of rank 0. It sends [`Orders`] and receives [`Report`]s, so text, JSON and
//! slow readers hold up no step. The loop ends when the front end drops its `Orders`.

use std::{
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use shardstep::Job;
use shardstep::models::{Engine, Event, Prompt, Result, Statistics};

use super::{sharing::from_first_rank, stopping::Signals};

/// Idle ranks meet this often, and so notice a signal or a rank that is gone.
const HEARTBEAT: Duration = Duration::from_millis(500);
/// A warm-up delays a prompt that arrives during it, so it begins only after this long without one.
const QUIET: Duration = Duration::from_millis(50);

/// What a front end says when the reports end early. The engine's own error is the one that is printed.
pub const ENGINE_STOPPED: &str = "the engine has stopped";

#[derive(Serialize, Deserialize)]
enum Order {
    Add(Vec<(usize, Prompt)>),
    Cancel(usize),
    End,
}

/// The front end's way to the engine. If that has stopped, orders are lost and the reports end.
pub struct Orders(Sender<Order>);

impl Orders {
    /// Has prompts join at one step, each under an id that was never used. They must have passed [`Prompt::check`].
    pub fn add(&self, prompts: impl IntoIterator<Item = (usize, Prompt)>) {
        self.0.send(Order::Add(prompts.into_iter().collect())).ok();
    }

    /// Events that are already on their way still arrive.
    pub fn cancel(&self, id: usize) {
        self.0.send(Order::Cancel(id)).ok();
    }
}

/// The news of one turn of the loop.
#[cfg_attr(not(feature = "serve"), expect(dead_code))]
pub struct Report {
    pub events: Vec<Event>,
    pub statistics: Statistics,
    /// Whether idle time has left nothing more to compile.
    pub is_warm: bool,
    /// Whether any rank has had one of the signals that the driver watches.
    pub is_signalled: bool,
}

pub struct Driver {
    orders: Receiver<Order>,
    reports: Sender<Report>,
    pub signals: Signals,
    /// Whether to spend idle time on compiling what later prompts may need.
    pub warms_up: bool,
    is_signalled: bool,
}

impl Driver {
    /// A driver and the front end's side of it, which only rank 0 uses.
    pub fn new() -> (Self, Orders, Receiver<Report>) {
        let ((order_sender, orders), (reports, report_receiver)) = (mpsc::channel(), mpsc::channel());
        let driver =
            Driver { orders, reports, signals: Signals::default(), warms_up: false, is_signalled: false };
        (driver, Orders(order_sender), report_receiver)
    }

    /// All ranks call this together.
    pub fn run(mut self, job: &Job, engine: &mut Engine) -> Result {
        loop {
            let patience = if self.warms_up { QUIET } else { HEARTBEAT };
            let orders = self.share_orders(job, if engine.is_idle() { patience } else { Duration::ZERO })?;
            if self.warms_up && orders.is_empty() && engine.is_idle() && !self.is_signalled {
                self.warms_up = engine.warm_up()?;
            }
            for order in orders {
                match order {
                    Order::Add(prompts) => {
                        prompts.into_iter().try_for_each(|(id, prompt)| engine.add(id, prompt))?
                    }
                    Order::Cancel(id) => engine.cancel(id),
                    Order::End => return Ok(()),
                }
            }
            let events = if engine.is_idle() { Vec::new() } else { engine.step()? };
            if job.rank() == 0 {
                let report = Report {
                    events,
                    statistics: engine.statistics(),
                    is_warm: !self.warms_up,
                    is_signalled: self.is_signalled,
                };
                self.reports.send(report).ok();
            }
        }
    }

    /// The orders that rank 0 has, or gets within `patience`. A busy step without news costs the ranks one vote.
    fn share_orders(&mut self, job: &Job, patience: Duration) -> Result<Vec<Order>> {
        let mut orders = if job.rank() == 0 { self.receive(Duration::ZERO) } else { Vec::new() };
        let has_new_signal = self.signals.has_arrived() && !self.is_signalled;
        if patience.is_zero() && !job.any(has_new_signal || !orders.is_empty())? {
            return Ok(orders);
        }
        let gather = || if orders.is_empty() { self.receive(patience) } else { orders };
        orders = if job.ranks() == 1 { gather() } else { from_first_rank(job, || Ok(gather()))? };
        self.is_signalled = job.any(self.signals.has_arrived())?;
        Ok(orders)
    }

    fn receive(&self, patience: Duration) -> Vec<Order> {
        match self.orders.recv_timeout(patience) {
            Ok(first) => [first].into_iter().chain(self.orders.try_iter()).collect(),
            Err(RecvTimeoutError::Timeout) => Vec::new(),
            Err(RecvTimeoutError::Disconnected) => vec![Order::End],
        }
    }
}

/// A prompt with the settings of `pattern`.
pub fn like(pattern: &Prompt, ids: Vec<u32>, place: u32) -> Prompt {
    let mut prompt = pattern.clone();
    (prompt.ids, prompt.place) = (ids, place);
    prompt
}

/// What a front end's thread returned. Its panic goes on in this thread.
pub fn joined<T>(outcome: thread::Result<T>) -> T {
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
