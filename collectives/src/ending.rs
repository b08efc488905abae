//! How the ranks of a job find out together whether it failed, and which of them reports that.

use std::time::Duration;

use crate::{
    Endpoint, Error,
    backoff::Backoff,
    mailbox::{Kind, Message},
};

/// How long a failed job waits for a rank that is busy or stalled.
const GRACE: Duration = Duration::from_secs(3);
/// The same after a signal, which a launcher follows with SIGKILL a second later.
const HASTY_GRACE: Duration = Duration::from_millis(300);
/// How many ranks a message lists.
const MOST_LISTED: usize = 4;

/// The error that a job ended with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The rank that failed first; of several that failed at the same moment, the lowest.
    pub rank: usize,
    /// Its error.
    pub message: String,
    /// Lines on where the ranks were, to follow the message. Empty if all had an error of their own.
    pub notes: String,
}

/// How a job ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ending {
    /// The same on all ranks that took part in the ending.
    pub failure: Option<Failure>,
    /// Whether all ranks did. If not, the mailbox cannot serve another job.
    pub complete: bool,
}

impl Endpoint {
    /// Leaves the job and waits for the other ranks: as long as they work, but briefly after a failure.
    pub fn end(&self) -> Ending {
        self.say_farewell(Kind::Done, "", "");
        let mut farewells: Vec<Option<Message>> = vec![None; self.size()];
        farewells[self.rank()] = self.farewell.borrow().clone();
        let backoff = Backoff::new(false);
        let mut failed_at = None;
        let ending = loop {
            let complete = self.gather_farewells(&mut farewells);
            let failure = self.first_failure(&farewells);
            let grace = if self.is_interrupted() { HASTY_GRACE } else { GRACE };
            let waited = backoff.waited();
            if complete || failure.is_some() && waited - *failed_at.get_or_insert(waited) > grace {
                let failure = failure.map(|(rank, message)| {
                    let notes = notes(&farewells, rank, &message);
                    Failure { rank, message, notes }
                });
                break Ending { failure, complete };
            }
            backoff.pause();
        };
        self.fail(Error::Other("the job has ended".into()));
        ending
    }

    /// Tells whether all have arrived, and this rank's own has been delivered.
    fn gather_farewells(&self, farewells: &mut [Option<Message>]) -> bool {
        let mut queues = self.mailbox.collect();
        for (rank, farewell) in farewells.iter_mut().enumerate().filter(|(_, farewell)| farewell.is_none()) {
            // Data that nobody received belongs to this job, and must not reach the next.
            *farewell = std::iter::from_fn(|| queues.take(rank)).find(|message| message.kind() != Kind::Data);
        }
        farewells.iter().all(Option::is_some) && queues.transport.undelivered().is_none()
    }

    fn first_failure(&self, farewells: &[Option<Message>]) -> Option<(usize, String)> {
        let told = farewells.iter().enumerate().find_map(|(rank, farewell)| {
            farewell
                .as_ref()
                .filter(|farewell| farewell.kind() == Kind::Failed)
                .map(|failed| (rank, failed.text()))
        });
        told.or_else(|| self.silence().map(|error| (self.rank(), error.to_string())))
    }
}

/// What the `message` of rank `first` leaves out: whose it is, who waited for what, and who never answered.
fn notes(farewells: &[Option<Message>], first: usize, message: &str) -> String {
    let (mut lines, mut waits, mut absent) = (Vec::new(), Vec::new(), Vec::new());
    let mut is_everyones = true;
    for (rank, farewell) in farewells.iter().enumerate() {
        let Some(farewell) = farewell else {
            absent.push(format!("rank {rank} did not answer"));
            continue;
        };
        let awaited = String::from_utf8_lossy(farewell.payload());
        is_everyones &= awaited.is_empty() && farewell.kind() != Kind::Done;
        if !message.contains(&*awaited) && !waits.contains(&awaited) && waits.len() < MOST_LISTED {
            lines.push(format!("rank {rank} was waiting for {awaited}"));
            waits.push(awaited);
        }
    }
    if absent.len() > MOST_LISTED {
        let more = absent.drain(MOST_LISTED..).count();
        absent.push(format!("nor did {more} more"));
    }
    let is_named = message.contains(&format!("rank {first} "));
    if !(is_named || is_everyones && absent.is_empty()) {
        lines.insert(0, format!("this is the error of rank {first}"));
    }
    lines.iter().chain(&absent).map(|line| format!("\n  {line}")).collect()
}
