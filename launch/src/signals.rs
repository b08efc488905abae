//! Ctrl-C and SIGTERM, which end a running job as an error would.
//!
//! A signal is taken only while a job runs, and only if the program has no handler of its own. A second one,
//! or a job that is slow to notice the first, ends the process as the signal usually does.

use std::{
    ffi::c_int,
    mem, ptr,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicI32, Ordering},
        mpsc::{RecvTimeoutError, Sender, channel},
    },
    thread,
    time::Duration,
};

use shardstep_collectives::Watch;

use crate::{Error, Result};

const SIGNALS: [(c_int, &str); 2] = [(libc::SIGINT, "SIGINT"), (libc::SIGTERM, "SIGTERM")];
const POLL: Duration = Duration::from_millis(100);
/// How long a job has to end after a signal. A rank notices one only when it next meets the others.
const GRACE: Duration = Duration::from_secs(2);

/// The signal that has arrived, or 0.
static ARRIVED: AtomicI32 = AtomicI32::new(0);
/// How many jobs are running.
static JOBS: Mutex<usize> = Mutex::new(0);

/// Takes the signals until it is dropped.
pub(crate) struct Handlers {
    /// Closing this ends the thread that enforces [`GRACE`].
    _running: Sender<()>,
}

impl Handlers {
    pub fn install() -> Result<Self> {
        let (running, ended) = channel();
        let enforce = move || {
            let is_running = |wait| ended.recv_timeout(wait) == Err(RecvTimeoutError::Timeout);
            while is_running(POLL) {
                if let Err(error) = Signals.check()
                    && is_running(GRACE)
                {
                    eprintln!("error: {error}");
                    // SAFETY: any signal may be sent. Its handler was reset when the first one arrived.
                    unsafe { libc::kill(libc::getpid(), ARRIVED.load(Ordering::Relaxed)) };
                    return;
                }
            }
        };
        let thread = thread::Builder::new().name("signals".into()).spawn(enforce);
        thread.map_err(|error| Error::Other(format!("cannot start a thread: {error}")))?;
        let mut jobs = JOBS.lock().unwrap_or_else(PoisonError::into_inner);
        *jobs += 1;
        replace(libc::SIG_DFL, handler());
        Ok(Handlers { _running: running })
    }
}

impl Drop for Handlers {
    fn drop(&mut self) {
        let mut jobs = JOBS.lock().unwrap_or_else(PoisonError::into_inner);
        *jobs -= 1;
        if *jobs == 0 {
            replace(handler(), libc::SIG_DFL);
            ARRIVED.store(0, Ordering::Relaxed);
        }
    }
}

fn handler() -> libc::sighandler_t {
    extern "C" fn note(signal: c_int) {
        ARRIVED.store(signal, Ordering::Relaxed);
    }
    note as extern "C" fn(c_int) as libc::sighandler_t
}

/// Gives each of the signals that has the handler `old` the handler `new`.
fn replace(old: libc::sighandler_t, new: libc::sighandler_t) {
    for (signal, _) in SIGNALS {
        // SAFETY: zeros are a valid action, and our handler only stores to an atomic.
        unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            if libc::sigaction(signal, ptr::null(), &mut action) == 0 && action.sa_sigaction == old {
                (action.sa_sigaction, action.sa_flags) = (new, libc::SA_RESETHAND | libc::SA_RESTART);
                libc::sigaction(signal, &action, ptr::null_mut());
            }
        }
    }
}

/// Fails every wait once a signal has arrived.
pub(crate) struct Signals;

impl Signals {
    pub const CTRL_C: Error = Error::Interrupted(SIGNALS[0].1);
}

impl Watch for Signals {
    fn check(&self) -> Result {
        let arrived = ARRIVED.load(Ordering::Relaxed);
        SIGNALS
            .iter()
            .find(|entry| entry.0 == arrived)
            .map_or(Ok(()), |entry| Err(Error::Interrupted(entry.1)))
    }

    fn abort(&self) {}
}
