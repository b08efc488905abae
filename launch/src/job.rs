//! One rank's life, from joining a job to its end. It is the same for threads and processes.

use std::{fmt::Display, rc::Rc};

use shardstep_collectives::{Ending, Endpoint, Failure, Mailbox, Patience, Watch};

use crate::{Error, Options, Rank, Result, gpus::SharedBoard, panics, signals::Signals};

pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What a rank is given before it meets the others.
pub(crate) struct Seat {
    pub mailbox: Mailbox,
    pub host: String,
    /// Of shardstep.
    pub version: &'static str,
    /// Present if the ranks are threads.
    pub board: Option<SharedBoard>,
}

/// How one rank's part in a job went.
pub(crate) struct Outcome<T, E> {
    /// The rank's own error if it was the first to fail, else that rank's message.
    pub result: Result<T, E>,
    pub ending: Ending,
    /// Whether the rank gave up waiting for another.
    pub timed_out: bool,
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
    let patience = Patience { timeout: None, silence: options.timeout, may_spin: false };
    let endpoint = Rc::new(Endpoint::new(seat.mailbox.clone(), patience));
    endpoint.watch(Rc::new(Signals));
    let index = endpoint.rank();
    let mut rank = None;
    let attempt = || work(Rc::clone(rank.insert(Rc::new(Rank::join(&endpoint, &seat, options)?))));
    let result = panics::catch(attempt)
        .unwrap_or_else(|panic| Err(Error::Other(format!("rank {index} {panic}")).into()));
    if let Err(error) = &result {
        endpoint.fail(Error::Other(error.to_string()));
    }
    let first_error = endpoint.error();
    let ending = endpoint.end();
    if let Some(rank) = rank {
        rank.release();
    }
    let result = match &ending.failure {
        // Whoever pressed Ctrl-C does not ask where the ranks were.
        Some(_) if Signals.check() == Err(Signals::CTRL_C) => Err(Signals::CTRL_C.into()),
        Some(Failure { rank, message, notes }) if *rank != index || result.is_ok() || !notes.is_empty() => {
            Err(Error::Other(format!("{message}{notes}")).into())
        }
        _ => result,
    };
    Outcome { result, ending, timed_out: matches!(first_error, Some(Error::Timeout { .. })) }
}

#[cfg(test)]
mod tests {
    use shardstep_collectives::threads::connect;

    use super::*;

    #[test]
    fn ranks_of_different_versions_all_learn_both() {
        let ranks = connect(3).into_iter().zip(["1.0.0", "1.0.0", "1.1.0"]).map(|(mailbox, version)| {
            let seat = Seat { mailbox, host: String::new(), version, board: None };
            std::thread::spawn(move || run_rank(seat, &Options::default(), |_| Ok::<_, Error>(())).result)
        });
        for rank in ranks.collect::<Vec<_>>() {
            let error = rank.join().unwrap().unwrap_err().to_string();
            assert!(error.starts_with("rank 0 runs shardstep 1.0.0, but rank 2 runs 1.1.0"), "{error}");
        }
    }
}
