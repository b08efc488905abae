//! Collectives through a non-blocking NCCL communicator, so that every wait is ours and has a deadline.

use std::{
    cell::OnceCell,
    ffi::c_int,
    rc::Rc,
    sync::mpsc::{Receiver, channel},
    thread,
    time::{Duration, Instant},
};

use cudarc::driver::sys::CUstream;
use shardstep_device::{Gpu, Stream};

use super::{
    Transfer,
    nccl_library::{Config, Handle, Nccl, Status, UniqueId, data_type, reduction},
};
use crate::{
    Collective, Element, Endpoint, Error, HostGroup, Piece, Result, collective::Route, endpoint::Watch,
};

/// NCCL frees a communicator only when all graphs that use it are gone. After this long we leave it be.
const TEARDOWN: Duration = Duration::from_secs(10);

/// One group's communicator. It lasts until the job ends or fails.
pub(super) struct Communicator {
    nccl: &'static Nccl,
    gpu: Gpu,
    handle: Handle,
    /// When the abort began, and a channel that closes when it is over. The handle is then off limits.
    teardown: OnceCell<(Instant, Receiver<()>)>,
}

impl Communicator {
    /// All of `ranks` call this together.
    pub fn connect(endpoint: &Rc<Endpoint>, gpu: Gpu, ranks: &[usize]) -> Result<Rc<Self>> {
        let (nccl, group) = (Nccl::shared()?, HostGroup::new(endpoint, ranks)?);
        gpu.bind()?;
        let (mut own, mut id) = (UniqueId([0; _]), UniqueId([0; _]));
        if group.member() == 0 {
            // SAFETY: the pointer is to a local.
            nccl.is_done(unsafe { (nccl.ncclGetUniqueId)(&mut own) })?;
        }
        group.run(&Collective::Broadcast { root: 0, count: own.0.len() }, Element::U8, &own.0, &mut id.0)?;
        let (size, member) = (ranks.len() as c_int, group.member() as c_int);
        let (mut handle, mut config) = (0, Config::NON_BLOCKING);
        // SAFETY: the pointers are to locals, which NCCL uses only before it returns.
        nccl.is_done(unsafe { (nccl.ncclCommInitRankConfig)(&mut handle, size, id, member, &mut config) })?;
        let communicator = Rc::new(Communicator { nccl, gpu, handle, teardown: OnceCell::new() });
        endpoint.watch(communicator.clone());
        communicator.settle(endpoint, ranks)?;
        Ok(communicator)
    }

    /// # Safety
    /// The transfer's buffers must outlive the work, and the job must not have failed.
    pub unsafe fn enqueue(&self, endpoint: &Endpoint, stream: &Stream, transfer: &Transfer) -> Result {
        let raw = stream.bind()?;
        // SAFETY: the communicator is alive and idle, and the group ends whatever happens inside it.
        let (start, calls, end) =
            unsafe { ((self.nccl.ncclGroupStart)(), self.issue(raw, transfer), (self.nccl.ncclGroupEnd)()) };
        for status in [start].into_iter().chain(calls).chain([end]) {
            self.nccl.is_done(status).map_err(|error| endpoint.fail(error))?;
        }
        self.settle(endpoint, &transfer.group.ranks)
    }

    /// # Safety
    /// As for [`Communicator::enqueue`], inside an NCCL group.
    unsafe fn issue(&self, stream: CUstream, transfer: &Transfer) -> Vec<Status> {
        let Transfer { routes, input, output, .. } = transfer;
        let (nccl, handle, kind) = (self.nccl, self.handle, data_type(transfer.element));
        let count = |route: &Route| route.bytes.len() / transfer.element.bytes();
        // Both ends know that a piece is empty, so both skip it.
        let is_filled = |route: &&Route| !route.bytes.is_empty();
        // SAFETY: the routes lie inside the buffers, and NCCL's own collectives touch just those bytes.
        unsafe {
            let send = |to: &Route| {
                (nccl.ncclSend)(transfer.source(to), count(to), kind, to.member as c_int, handle, stream)
            };
            let receive = |from: &Route| {
                (nccl.ncclRecv)(
                    transfer.target(from),
                    count(from),
                    kind,
                    from.member as c_int,
                    handle,
                    stream,
                )
            };
            let reduce = |op, to: &Route| {
                (nccl.ncclReduce)(
                    transfer.source(to),
                    *output,
                    count(to),
                    kind,
                    op,
                    to.member as c_int,
                    handle,
                    stream,
                )
            };
            match *transfer.collective {
                Collective::AllReduce { op, count } => {
                    vec![(nccl.ncclAllReduce)(*input, *output, count, kind, reduction(op), handle, stream)]
                }
                Collective::AllGather { ref pieces } if is_regular(pieces) => {
                    vec![(nccl.ncclAllGather)(*input, *output, pieces[0].count, kind, handle, stream)]
                }
                Collective::ReduceScatter { op, ref pieces } if is_regular(pieces) => {
                    vec![(nccl.ncclReduceScatter)(
                        *input,
                        *output,
                        pieces[0].count,
                        kind,
                        reduction(op),
                        handle,
                        stream,
                    )]
                }
                Collective::ReduceScatter { op, .. } => {
                    routes.sends.iter().filter(is_filled).map(|to| reduce(reduction(op), to)).collect()
                }
                Collective::Broadcast { root, count } => {
                    vec![(nccl.ncclBroadcast)(*input, *output, count, kind, root as c_int, handle, stream)]
                }
                _ => {
                    let sends = routes.sends.iter().filter(is_filled).map(send);
                    sends.chain(routes.receives.iter().filter(is_filled).map(receive)).collect()
                }
            }
        }
    }

    /// Waits until the last call has connected to its peers and enqueued its work.
    fn settle(&self, endpoint: &Endpoint, ranks: &[usize]) -> Result {
        endpoint.wait(|| format!("NCCL to connect ranks {ranks:?}"), || Ok(self.is_idle()?.then_some(())))
    }

    fn is_idle(&self) -> Result<bool> {
        if self.teardown.get().is_some() {
            return Err(Error::Aborted);
        }
        let mut status = 0;
        // SAFETY: the communicator is alive, and the pointer is to a local.
        self.nccl.is_done(unsafe { (self.nccl.ncclCommGetAsyncError)(self.handle, &mut status) })?;
        self.nccl.is_done(status)
    }
}

/// Whether the pieces are equal and packed in order, as NCCL's collectives need them.
fn is_regular(pieces: &[Piece]) -> bool {
    let count = pieces[0].count;
    pieces.iter().enumerate().all(|(member, &piece)| piece == Piece { offset: member * count, count })
}

impl Watch for Communicator {
    fn check(&self) -> Result {
        self.is_idle().map(drop)
    }

    /// Aborting also serves a job that went well: unlike destroying, it needs nothing from other ranks.
    fn abort(&self) {
        self.teardown.get_or_init(|| {
            let (nccl, gpu, handle, (running, over)) = (self.nccl, self.gpu, self.handle, channel());
            let abort = move || {
                let _running = running;
                // SAFETY: this is the handle's last use.
                gpu.bind().map(|()| unsafe { (nccl.ncclCommAbort)(handle) })
            };
            if let Err(error) = thread::Builder::new().name("NCCL teardown".into()).spawn(abort) {
                tracing::warn!(%error, "an NCCL communicator was not freed");
            }
            (Instant::now(), over)
        });
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.abort();
        if let Some((start, over)) = self.teardown.get() {
            let _closed_or_late = over.recv_timeout(TEARDOWN.saturating_sub(start.elapsed()));
        }
    }
}
