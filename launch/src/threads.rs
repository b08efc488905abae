//! A job whose ranks are threads of this process.

use std::{fmt::Display, panic::resume_unwind, rc::Rc, thread};

use shardstep_collectives::threads::connect;

use crate::{
    Error, Options, Rank, Result,
    gpus::SharedBoard,
    job::{Seat, run_rank},
};

/// Every rank talks to every other, so far more threads than this would only exhaust the host.
const MOST_THREADS: usize = 256;
/// Twice the usual stack of a main thread, where the same work runs under a launcher.
const STACK_BYTES: usize = 16 << 20;

pub(crate) fn run<T, E>(options: &Options, work: &(impl Fn(Rc<Rank>) -> Result<T, E> + Sync)) -> Result<T, E>
where
    T: Send,
    E: From<Error> + Display + Send,
{
    let size = options.threads.unwrap_or(1);
    if !(1..=MOST_THREADS).contains(&size) {
        return Err(
            Error::Other(format!("cannot run {size} ranks as threads: choose 1 to {MOST_THREADS}")).into()
        );
    }
    let board = SharedBoard::default();
    let mut outcomes = thread::scope(|scope| {
        let mut threads = Vec::new();
        // If a thread cannot start, dropping the remaining mailboxes ends the ranks that did.
        for (index, mailbox) in connect(size).into_iter().enumerate() {
            let seat =
                Seat { mailbox, host: String::new(), local_rank: Some(index), board: Some(board.clone()) };
            let builder = thread::Builder::new().name(format!("rank {index}")).stack_size(STACK_BYTES);
            let thread = builder.spawn_scoped(scope, move || run_rank(seat, options, work));
            threads
                .push(thread.map_err(|error| Error::Other(format!("cannot start rank {index}: {error}")))?);
        }
        let join =
            |thread: thread::ScopedJoinHandle<_>| thread.join().unwrap_or_else(|panic| resume_unwind(panic));
        Ok::<Vec<_>, Error>(threads.into_iter().map(join).collect())
    })?;
    let reporter = outcomes[0].ending.failure.as_ref().map_or(0, |failure| failure.rank);
    outcomes.swap_remove(reporter).result
}
