//! A job whose ranks are threads of this process.

use std::{
    fmt::Display,
    panic::resume_unwind,
    process,
    rc::Rc,
    sync::mpsc::{Receiver, RecvTimeoutError, channel},
    thread,
    time::{Duration, Instant},
};

use shardstep_collectives::threads::connect;

use crate::{
    Error, Options, Rank, Result,
    gpus::SharedBoard,
    job::{Outcome, Seat, VERSION, run_rank},
};

/// Every rank talks to every other, so far more threads than this would only exhaust the host.
const MOST_THREADS: usize = 256;
/// Twice the usual stack of a main thread, where the same work runs under a launcher.
const STACK_BYTES: usize = 16 << 20;
/// Lets ranks that have ended free their memory.
const LEAST_GRACE: Duration = Duration::from_secs(2);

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
        let (mut threads, (reporter, reports)) = (Vec::new(), channel());
        // If a thread cannot start, dropping the remaining mailboxes ends the ranks that did.
        for (index, mailbox) in connect(size).into_iter().enumerate() {
            let seat = Seat { mailbox, host: String::new(), version: VERSION, board: Some(board.clone()) };
            let builder = thread::Builder::new().name(format!("rank {index}")).stack_size(STACK_BYTES);
            let reporter = reporter.clone();
            let thread = builder.spawn_scoped(scope, move || {
                let outcome = run_rank(seat, options, work);
                let _nobody_listens = reporter.send(Report::of(&outcome, options));
                outcome
            });
            threads
                .push(thread.map_err(|error| Error::Other(format!("cannot start rank {index}: {error}")))?);
        }
        drop(reporter);
        outwait(&reports);
        let join =
            |thread: thread::ScopedJoinHandle<_>| thread.join().unwrap_or_else(|panic| resume_unwind(panic));
        Ok::<Vec<_>, Error>(threads.into_iter().map(join).collect())
    })?;
    let reporter = outcomes[0].ending.failure.as_ref().map_or(0, |failure| failure.rank);
    outcomes.swap_remove(reporter).result
}

/// A rank's word that its job has failed, and that others have not ended.
struct Report {
    error: String,
    /// How much longer they may take.
    grace: Duration,
}

impl Report {
    /// A rank that is busy may take the timeout. One that others have already waited for has had it.
    fn of<T, E: Display>(outcome: &Outcome<T, E>, options: &Options) -> Option<Report> {
        let error = outcome.result.as_ref().err().filter(|_| !outcome.ending.complete)?.to_string();
        Some(Report {
            error,
            grace: if outcome.timed_out { LEAST_GRACE } else { options.timeout.max(LEAST_GRACE) },
        })
    }
}

/// Returns once all ranks have ended. A thread cannot be stopped or left behind, as it borrows from the
/// caller, so one that outlasts a failed job takes the process with it.
fn outwait(reports: &Receiver<Option<Report>>) {
    let mut deadline: Option<(Instant, String)> = None;
    loop {
        let left =
            deadline.as_ref().map_or(Duration::MAX, |(end, _)| end.saturating_duration_since(Instant::now()));
        match reports.recv_timeout(left) {
            Ok(report) => {
                let end =
                    report.and_then(|report| Some((Instant::now().checked_add(report.grace)?, report.error)));
                deadline = deadline.into_iter().chain(end).min();
            }
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {
                eprintln!("error: {}", deadline.map(|(_, error)| error).unwrap_or_default());
                process::exit(1);
            }
        }
    }
}
