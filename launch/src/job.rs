//! One rank's life, from joining a job to its end. It is the same for threads and processes.

use std::{fmt::Display, rc::Rc};

use shardstep_collectives::{Ending, Endpoint, Mailbox, Patience};

use crate::{Error, Options, Rank, Result, gpus::SharedBoard, panics};

/// What a rank is given before it meets the others.
pub(crate) struct Seat {
    pub mailbox: Mailbox,
    pub host: String,
    /// The rank's position on its host, if its launcher said.
    pub local_rank: Option<usize>,
    /// Present if the ranks are threads.
    pub board: Option<SharedBoard>,
}

/// How one rank's part in a job went.
pub(crate) struct Outcome<T, E> {
    /// The rank's own error if it was the first to fail, else that rank's message.
    pub result: Result<T, E>,
    pub ending: Ending,
}

pub(crate) fn run_rank<T, E>(
    seat: Seat,
    options: &Options,
    work: impl FnOnce(Rc<Rank>) -> Result<T, E>,
) -> Outcome<T, E>
where
    E: From<Error> + Display,
{
    // Processes reach a job at different times, and CUDA can be slow to start.
    let endpoint = Rc::new(Endpoint::new(seat.mailbox.clone(), Patience { timeout: None, may_spin: false }));
    let index = endpoint.rank();
    let mut rank = None;
    let attempt = || work(Rc::clone(rank.insert(Rc::new(Rank::join(&endpoint, &seat, options)?))));
    let result = panics::catch(attempt)
        .unwrap_or_else(|panic| Err(Error::Other(format!("rank {index} {panic}")).into()));
    if let Err(error) = &result {
        endpoint.fail(Error::Other(error.to_string()));
    }
    let ending = endpoint.end();
    if let Some(rank) = rank {
        rank.release();
    }
    let result = match &ending.failure {
        Some(failure) if failure.rank != index || result.is_ok() => {
            Err(Error::Other(failure.message.clone()).into())
        }
        _ => result,
    };
    Outcome { result, ending }
}
