//! The host memory that waiting kernels poll: why they must stop, and the time.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering},
        mpsc::{RecvTimeoutError, Sender, channel},
    },
    thread::{self, JoinHandle},
};

use shardstep_device::{Address, Gpu, HostMemory, Stopwatch};

use crate::{Error, Result};

/// The kernel's `Status`.
#[repr(C)]
struct Words {
    cause: AtomicU32,
    nanoseconds: AtomicU64,
}

/// A GPU runs on while its process is suspended, so its own clock is no measure of a wait. A thread keeps this one.
pub(super) struct Status {
    memory: Arc<HostMemory>,
    /// The thread ends when the channel closes.
    clock: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Status {
    pub fn new(gpu: &Gpu) -> Result<Status> {
        let (memory, (running, ended)) = (Arc::new(HostMemory::new(gpu, size_of::<Words>())?), channel());
        let shared = Arc::clone(&memory);
        let tick = move || {
            let stopwatch = Stopwatch::start();
            while ended.recv_timeout(Stopwatch::TICK) == Err(RecvTimeoutError::Timeout) {
                words(&shared).nanoseconds.store(stopwatch.elapsed().as_nanos() as u64, Ordering::Relaxed);
            }
        };
        let thread = thread::Builder::new().name("kernels' clock".into()).spawn(tick);
        let thread = thread.map_err(|error| Error::Other(format!("cannot start a thread: {error}")))?;
        Ok(Status { memory, clock: Some((running, thread)) })
    }

    pub fn address(&self) -> Address {
        self.memory.address()
    }

    /// Zero, or why all kernels must stop waiting.
    pub fn cause(&self) -> &AtomicU32 {
        &words(&self.memory).cause
    }
}

fn words(memory: &HostMemory) -> &Words {
    // SAFETY: the memory is aligned, has this size and starts as zeros, and the host uses it only through this.
    unsafe { &*memory.as_ptr().cast() }
}

impl Drop for Status {
    /// Freeing the memory may wait for the GPU, so it is not left to the clock's thread.
    fn drop(&mut self) {
        if let Some((running, thread)) = self.clock.take() {
            drop(running);
            drop(thread.join());
        }
    }
}
