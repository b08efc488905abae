//! The transport between processes: non-blocking MPI messages, in buffers that it owns.
//!
//! MPI's own collectives cannot be abandoned, cannot name a missing rank and do not notice ranks that
//! are in different calls. Messages can do all three.

use std::{
    collections::VecDeque,
    ffi::c_int,
    mem::{self, MaybeUninit},
    sync::Arc,
    time::Duration,
};

use mpi::{Threading, environment::Universe, ffi, traits::Communicator};

use crate::{
    Error, Mailbox, Result,
    backoff::Backoff,
    mailbox::{Kind, Message, Transport},
    pulse,
};

/// MPI counts in `int`, so a message travels in parts of at most this many bytes.
const PART_BYTES: usize = 16 << 20;
/// The tag of a message's last part.
const LAST: c_int = 0;
/// The tag of its other parts.
const MORE: c_int = 1;

/// MPI, which a process can start only once.
pub struct World {
    mailbox: Mailbox,
    /// Dropping it would wait for all ranks, however long that takes.
    universe: mem::ManuallyDrop<Universe>,
}

impl World {
    /// Starts MPI, which nothing else in this process may use.
    pub fn start() -> Result<Self> {
        let (universe, threading) = mpi::initialize_with_threading(Threading::Serialized)
            .ok_or_else(|| Error::Other("MPI was already started by other code in this process".into()))?;
        let universe = mem::ManuallyDrop::new(universe);
        if threading < Threading::Serialized {
            return Err(Error::Other("this MPI library lacks MPI_THREAD_SERIALIZED".into()));
        }
        let (rank, size) = (universe.world().rank() as usize, universe.world().size() as usize);
        let transport =
            Requests { sends: Vec::new(), receives: VecDeque::new(), partial: vec![Vec::new(); size] };
        let mailbox = Mailbox::new(rank, size, Box::new(transport));
        pulse::start(mailbox.clone())
            .map_err(|error| Error::Other(format!("cannot start a thread: {error}")))?;
        Ok(World { mailbox, universe })
    }

    /// The name and version of the MPI library. Asking does not start it.
    pub fn library() -> String {
        let text = mpi::environment::library_version().unwrap_or_default();
        text.split([',', '\n', '\0'])
            .next()
            .unwrap_or_default()
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// This process's mailbox.
    pub fn mailbox(&self) -> &Mailbox {
        &self.mailbox
    }

    /// The name of this process's host.
    pub fn host(&self) -> String {
        let _serialized = self.mailbox.lock();
        mpi::environment::processor_name().unwrap_or_default()
    }

    /// Between jobs, waits to see whether `rank` exits. False if it starts a job or the time is up.
    pub fn sees_exit_of(&self, rank: usize, timeout: Duration) -> bool {
        let backoff = Backoff::new(false);
        while backoff.waited() < timeout {
            if let Some(kind) = self.mailbox.collect().peek(rank) {
                return kind == Kind::Exited;
            }
            backoff.pause();
        }
        false
    }

    /// Waits until all processes are about to exit. Any that starts a job instead fails.
    /// The error is a rank that gave no sign of life for `silence`.
    pub fn await_exits(&self, silence: Duration) -> Result {
        self.mailbox.lock().pulse.is_mute = true;
        self.mailbox.send_to_others(&Message::new(Kind::Exited, "", &[]));
        let (backoff, mut awaited) = (Backoff::new(false), self.mailbox.others().collect::<Vec<_>>());
        loop {
            let mut queues = self.mailbox.collect();
            awaited.retain(|&rank| queues.take(rank).is_none_or(|message| message.kind() != Kind::Exited));
            if awaited.is_empty() && queues.transport.undelivered().is_none() {
                return Ok(());
            }
            if let Some(absent) = queues.pulse.silent(silence) {
                return Err(Error::Silent { rank: self.mailbox.rank(), absent, timeout: silence });
            }
            drop(queues);
            backoff.pause();
        }
    }

    /// Stops MPI, after [`World::await_exits`].
    pub fn finalize(self) {
        self.mailbox.lock().pulse.is_stopped = true;
        drop(mem::ManuallyDrop::into_inner(self.universe));
    }

    /// Kills all processes of the job, stalled ones too.
    pub fn abort(&self) -> ! {
        self.mailbox.lock().pulse.is_stopped = true;
        self.universe.world().abort(1)
    }
}

/// A transfer under way, with the buffer that MPI uses until it is over.
struct Request<B> {
    handle: ffi::MPI_Request,
    peer: usize,
    tag: c_int,
    buffer: B,
}

impl<B> Request<B> {
    fn is_over(&mut self) -> bool {
        let mut over = 0;
        // SAFETY: the handle is a live request, or the null request that MPI left when it ended.
        unsafe { ffi::MPI_Test(&mut self.handle, &mut over, ffi::RSMPI_STATUS_IGNORE) };
        over != 0
    }
}

/// All transfers under way. MPI's errors are fatal, so its return codes carry no news.
struct Requests {
    sends: Vec<Request<Message>>,
    receives: VecDeque<Request<Vec<u8>>>,
    /// By sender, the parts received so far of its next message.
    partial: Vec<Vec<u8>>,
}

// SAFETY: MPI runs at the serialized level, and the mailbox's lock admits one thread at a time.
unsafe impl Send for Requests {}

impl Requests {
    /// Starts to receive the next part that has been announced, if there is one.
    fn accept() -> Option<Request<Vec<u8>>> {
        let (mut found, mut count) = (0, 0);
        let (mut message, mut status, mut handle) =
            (MaybeUninit::uninit(), MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: each value is read only after MPI has written it. The buffer has the part's size, and
        // the request keeps it until the transfer is over.
        unsafe {
            let (sender, tag, world) = (ffi::RSMPI_ANY_SOURCE, ffi::RSMPI_ANY_TAG, ffi::RSMPI_COMM_WORLD);
            ffi::MPI_Improbe(sender, tag, world, &mut found, message.as_mut_ptr(), status.as_mut_ptr());
            if found == 0 {
                return None;
            }
            ffi::MPI_Get_count(status.as_ptr(), ffi::RSMPI_UINT8_T, &mut count);
            let mut buffer = vec![0u8; count as usize];
            let data = buffer.as_mut_ptr().cast();
            ffi::MPI_Imrecv(data, count, ffi::RSMPI_UINT8_T, message.as_mut_ptr(), handle.as_mut_ptr());
            let (peer, tag) = ((*status.as_ptr()).MPI_SOURCE as usize, (*status.as_ptr()).MPI_TAG);
            Some(Request { handle: handle.assume_init(), peer, tag, buffer })
        }
    }

    /// Removes a part that has arrived, and that follows no unfinished part of the same sender.
    fn arrived(&mut self) -> Option<Request<Vec<u8>>> {
        let mut held_up = Vec::new();
        let position = self.receives.iter_mut().position(|request| {
            let arrived = !held_up.contains(&request.peer) && request.is_over();
            held_up.extend((!arrived).then_some(request.peer));
            arrived
        })?;
        self.receives.remove(position)
    }
}

impl Transport for Requests {
    fn send(&mut self, to: usize, message: Message) {
        let parts = message.0.len().div_ceil(PART_BYTES);
        for (index, part) in message.0.chunks(PART_BYTES).enumerate() {
            let tag = if index + 1 == parts { LAST } else { MORE };
            let (data, count) = (part.as_ptr().cast(), part.len() as c_int);
            let mut handle = MaybeUninit::uninit();
            // SAFETY: the request keeps the message alive until the transfer is over. MPI writes the handle.
            let handle = unsafe {
                let (bytes, world) = (ffi::RSMPI_UINT8_T, ffi::RSMPI_COMM_WORLD);
                ffi::MPI_Isend(data, count, bytes, to as c_int, tag, world, handle.as_mut_ptr());
                handle.assume_init()
            };
            self.sends.push(Request { handle, peer: to, tag, buffer: message.clone() });
        }
    }

    fn receive(&mut self) -> Option<(usize, Message)> {
        self.receives.extend(std::iter::from_fn(Self::accept));
        loop {
            let Request { peer, tag, mut buffer, .. } = self.arrived()?;
            let partial = &mut self.partial[peer];
            if partial.is_empty() {
                *partial = buffer;
            } else {
                partial.append(&mut buffer);
            }
            if tag == LAST {
                return Some((peer, Message(Arc::new(mem::take(partial)))));
            }
        }
    }

    fn undelivered(&mut self) -> Option<usize> {
        self.sends.retain_mut(|request| !request.is_over());
        self.sends.first().map(|request| request.peer)
    }
}

impl Drop for Requests {
    fn drop(&mut self) {
        // MPI may still use the buffers of unfinished transfers.
        mem::forget((mem::take(&mut self.sends), mem::take(&mut self.receives)));
    }
}
