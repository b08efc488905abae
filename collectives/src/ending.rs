//! How the ranks of a job find out together whether it failed, and which of them reports that.

use std::time::{Duration, Instant};

use crate::{
    Endpoint, Error,
    endpoint::Backoff,
    mailbox::{Kind, Message},
};

/// How long a failed job waits for a rank that is busy or stalled.
const GRACE: Duration = Duration::from_secs(3);

/// The error that a job ended with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The rank that failed first; of several that failed at the same moment, the lowest.
    pub rank: usize,
    /// Its error.
    pub message: String,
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
        self.say_farewell(Kind::Done, "");
        let mut farewells: Vec<Option<Message>> = vec![None; self.size()];
        farewells[self.rank()] = self.farewell.borrow().clone();
        let backoff = Backoff::new(false);
        let mut failed_at = None;
        let ending = loop {
            let ending = self.gather_farewells(&mut farewells);
            let overdue =
                ending.failure.is_some() && failed_at.get_or_insert_with(Instant::now).elapsed() > GRACE;
            if ending.complete || overdue {
                break ending;
            }
            backoff.pause();
        };
        self.fail(Error::Other("the job has ended".into()));
        ending
    }

    fn gather_farewells(&self, farewells: &mut [Option<Message>]) -> Ending {
        let mut queues = self.mailbox.collect();
        for (rank, farewell) in farewells.iter_mut().enumerate().filter(|(_, farewell)| farewell.is_none()) {
            // Data that nobody received belongs to this job, and must not reach the next.
            *farewell = std::iter::from_fn(|| queues.take(rank)).find(|message| message.kind() != Kind::Data);
        }
        let failure = farewells.iter().enumerate().find_map(|(rank, farewell)| {
            let farewell = farewell.as_ref().filter(|farewell| farewell.kind() == Kind::Failed)?;
            Some(Failure { rank, message: farewell.text() })
        });
        let complete = farewells.iter().all(Option::is_some) && queues.transport.undelivered().is_none();
        Ending { failure, complete }
    }
}
