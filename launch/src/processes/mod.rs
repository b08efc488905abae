//! A job with one rank in each process that a launcher started.

#[cfg(feature = "mpi")]
mod mpi;

use std::{process, thread, time::Duration};

#[cfg(feature = "mpi")]
pub(crate) use mpi::run;

use crate::{Error, discovery::Launch};

#[cfg(not(feature = "mpi"))]
pub(crate) fn run<T, E: From<Error>>(
    launch: &Launch,
    _: &crate::Options,
    _: &impl Fn(std::rc::Rc<crate::Rank>) -> Result<T, E>,
) -> Result<T, E> {
    let reason = "this build has no MPI: rebuild with `--features mpi`, or run the ranks as threads";
    Err(refuse(launch, reason).into())
}

/// Fails a launch whose processes cannot reach each other. Only rank 0 returns, to report it.
fn refuse(launch: &Launch, reason: &str) -> Error {
    if launch.rank != 0 {
        // A launcher kills the job at the first failure, so rank 0 gets time to print.
        thread::sleep(Duration::from_secs(5));
        process::exit(1);
    }
    Error::Other(format!("{} started {} ranks, but {reason}", launch.launcher, launch.size))
}
