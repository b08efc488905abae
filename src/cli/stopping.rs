//! The signals on which a training run saves and stops, and a server finishes its requests.

use std::{
    ffi::c_int,
    mem, ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use shardstep::Job;
use shardstep::models::Result;
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2},
    flag, low_level,
};

const SIGNALS: [c_int; 5] = [SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2];
/// Also the least time between two presses of Ctrl-C. `timeout` sends each signal twice at once.
const POLL: Duration = Duration::from_millis(20);
/// How long a run that has nothing to save may take to end, as it may be waiting for a pipe or a download.
const GRACE: Duration = Duration::from_secs(2);

/// This process's signals. By default none is taken, and they end a job as an error does.
#[derive(Clone, Default)]
pub struct Signals {
    /// The latest, or 0.
    arrived: Arc<AtomicUsize>,
    has_work: Arc<AtomicBool>,
}

impl Signals {
    /// Takes the signals for the rest of the process's life.
    pub fn take() -> Result<Self> {
        let (signals, is_impatient) = (Signals::default(), Arc::new(AtomicBool::new(false)));
        for signal in SIGNALS.into_iter().filter(|&signal| !is_ignored(signal)) {
            if signal == SIGINT {
                flag::register_conditional_default(signal, is_impatient.clone())?;
            }
            flag::register_usize(signal, signals.arrived.clone(), signal as usize)?;
        }
        let watched = signals.clone();
        thread::Builder::new().name("stopping".into()).spawn(move || watched.watch(&is_impatient))?;
        Ok(signals)
    }

    fn watch(&self, is_impatient: &AtomicBool) {
        let mut waited = Duration::ZERO;
        loop {
            let signal = self.arrived();
            thread::sleep(POLL);
            let Some(signal) = signal else { continue };
            is_impatient.fetch_or(signal == SIGINT, Relaxed);
            waited += POLL;
            if waited >= GRACE && !self.has_work.load(Relaxed) {
                let _does_not_return = low_level::emulate_default_handler(signal);
            }
        }
    }

    fn arrived(&self) -> Option<c_int> {
        Some(self.arrived.load(Relaxed) as c_int).filter(|&signal| signal != 0)
    }

    pub fn has_arrived(&self) -> bool {
        self.arrived().is_some()
    }

    /// From here on, a signal waits for the run however long it takes.
    pub fn begin_work(&self) {
        self.has_work.store(true, Relaxed);
    }

    /// The name of a signal that any rank has had. All ranks call this together.
    pub fn on_any_rank(&self, job: &Job) -> Result<Option<&'static str>> {
        let own = self.arrived();
        if job.any(own.is_some())? {
            for signal in SIGNALS {
                if job.any(own == Some(signal))? {
                    return Ok(low_level::signal_name(signal));
                }
            }
        }
        Ok(None)
    }
}

/// `nohup` ignores SIGHUP for us, and a shell does so with SIGINT for what it runs in the background.
fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zeros are a valid action, and with no new one the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
