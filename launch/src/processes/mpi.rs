//! Jobs over MPI, which starts with the first of them and stops when the process exits.

use std::{
    fmt::Display,
    process,
    rc::Rc,
    sync::{Mutex, MutexGuard, TryLockError},
    time::Duration,
};

use shardstep_collectives::mpi::World;

use super::refuse;
use crate::{
    Error, Options, Rank, Result,
    discovery::Launch,
    job::{Outcome, Seat, VERSION, run_rank},
};

/// Locked for the length of a job.
static STATE: Mutex<State> = Mutex::new(State { world: None, stalled: false, timeout: Duration::MAX });

struct State {
    world: Option<World>,
    /// Whether a job failed and some rank never answered.
    stalled: bool,
    /// That of the latest job.
    timeout: Duration,
}

pub(crate) fn run<T, E>(
    launch: &Launch,
    options: &Options,
    work: &impl Fn(Rc<Rank>) -> Result<T, E>,
) -> Result<T, E>
where
    E: From<Error> + Display,
{
    let mut state =
        idle_state().ok_or_else(|| Error::Other("under a launcher, jobs must run one at a time".into()))?;
    if state.stalled {
        return Err(Error::Other("a rank has not answered since an earlier job failed".into()).into());
    }
    let State { world, stalled, timeout } = &mut *state;
    *timeout = options.timeout;
    let world = match world {
        Some(world) => world,
        None => world.insert(start(launch)?),
    };
    let seat = Seat { mailbox: world.mailbox().clone(), host: world.host(), version: VERSION, board: None };
    let Outcome { result, ending, .. } = run_rank(seat, options, |rank| {
        check_threads(launch, options)?;
        work(rank)
    });
    *stalled = !ending.complete;
    // Exiting before the reporter has printed would make the launcher kill it.
    let reporter = ending.failure.map(|failure| failure.rank).filter(|&rank| rank != world.mailbox().rank());
    if reporter.is_some_and(|rank| world.sees_exit_of(rank, options.timeout.max(TIME_TO_REPORT))) {
        drop(state);
        process::exit(1);
    }
    result
}

/// Longer than the reporting rank takes to give up on stalled ranks, free its GPU and print.
const TIME_TO_REPORT: Duration = Duration::from_secs(30);
/// MPI's own ways out have no deadline, and wait for hosts that may be gone.
const SECONDS_TO_ABORT: u32 = 5;
const SECONDS_TO_FINALIZE: u32 = 120;

fn idle_state() -> Option<MutexGuard<'static, State>> {
    match STATE.try_lock() {
        Ok(state) => Some(state),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

fn start(launch: &Launch) -> Result<World> {
    let world = World::start().map_err(|error| refuse(launch, &error.to_string()))?;
    let size = world.mailbox().size();
    if size != launch.size {
        let reason =
            format!("MPI sees {size}: use the launcher of the MPI library that this program was built with");
        return Err(refuse(launch, &reason));
    }
    // SAFETY: `stop` is a plain function that lives as long as the process.
    unsafe { libc::atexit(stop) };
    Ok(world)
}

/// A process that exits in mid-job leaves MPI running, which makes the launcher end the others.
extern "C" fn stop() {
    let Some(mut state) = idle_state() else { return };
    let Some(world) = state.world.take() else { return };
    let is_whole = !state.stalled
        && world.await_exits(state.timeout).inspect_err(|error| eprintln!("error: {error}")).is_ok();
    // SAFETY: this only sets a timer, whose signal ends a process that is exiting anyway.
    unsafe { libc::alarm(if is_whole { SECONDS_TO_FINALIZE } else { SECONDS_TO_ABORT }) };
    if is_whole { world.finalize() } else { world.abort() }
}

fn check_threads(launch: &Launch, options: &Options) -> Result {
    match options.threads {
        Some(threads) if threads != launch.size => Err(Error::Other(format!(
            "{threads} ranks were asked for, but {} started {}",
            launch.launcher, launch.size
        ))),
        _ => Ok(()),
    }
}
