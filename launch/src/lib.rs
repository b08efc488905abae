//! Starting and ending a job: as threads of one process, or as one rank per process under a launcher.

mod assignment;
mod cores;
mod discovery;
mod gpus;
mod job;
mod options;
mod panics;
mod processes;
mod rank;
mod signals;
mod threads;

use std::{fmt::Display, rc::Rc};

pub use options::{Device, Options};
pub use rank::Rank;
use shardstep_collectives::Watch;
pub use shardstep_collectives::{Error, Result};

use discovery::Launch;

/// The number of ranks that a launcher such as `mpirun` or `srun` started, if it started several.
///
/// Every process prints an error that arises outside [`run`]. To show it once, return it from inside.
pub fn launched_ranks() -> Result<Option<usize>> {
    Ok(Launch::of_this_process()?.map(|launch| launch.size))
}

/// Runs `work` on every rank, and returns the value of this process's lowest rank.
///
/// When a rank returns an error, panics or leaves while others need it, all ranks end, and the result is
/// the first error. Under a launcher one process returns that error, and the others wait to see what comes
/// of it. If it exits, they exit with status 1, in silence. If it runs another job, they return the error too.
///
/// A rank that does not end with the others is killed, and so is its process if it is a thread.
pub fn run<T, E>(options: &Options, work: impl Fn(Rc<Rank>) -> Result<T, E> + Sync) -> Result<T, E>
where
    T: Send,
    E: From<Error> + Display + Send,
{
    gpus::prepare(options);
    let _handlers = signals::Handlers::install()?;
    let value = match Launch::of_this_process()? {
        Some(launch) => processes::run(&launch, options, &work),
        None => threads::run(options, &work),
    }?;
    signals::Signals.check()?;
    Ok(value)
}

/// The name and version of the MPI library, if this build has one.
pub fn mpi_library() -> Option<String> {
    #[cfg(feature = "mpi")]
    return Some(shardstep_collectives::mpi::World::library());
    #[cfg(not(feature = "mpi"))]
    None
}

/// As [`run`], but always as threads of this process, whatever started it.
pub fn run_threads<T, E>(options: &Options, work: impl Fn(Rc<Rank>) -> Result<T, E> + Sync) -> Result<T, E>
where
    T: Send,
    E: From<Error> + Display + Send,
{
    gpus::prepare(options);
    threads::run(options, &work)
}
