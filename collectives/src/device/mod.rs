//! Collectives on GPU memory, which are enqueued on a stream and can be captured.

mod nccl;
mod nccl_library;
mod peer;

use std::{cell::RefCell, collections::HashMap, rc::Rc, sync::Arc};

pub use nccl_library::find_nccl;
pub use peer::PeerBoard;
use shardstep_device::{Address, DeviceMemory, Gpu, Stream};

use crate::{
    Collective, Element, Endpoint, Error, Result,
    collective::{Route, Routes},
    group::Group,
};
use nccl::Communicator;

/// A run of bytes on a GPU, aligned for its elements. The default is empty.
#[derive(Clone, Copy, Debug, Default)]
pub struct DeviceSlice {
    /// Where it starts.
    pub address: Address,
    /// Its size.
    pub bytes: usize,
}

impl From<&DeviceMemory> for DeviceSlice {
    fn from(memory: &DeviceMemory) -> Self {
        DeviceSlice { address: memory.address(), bytes: memory.bytes() }
    }
}

/// A rank's GPU, and its way to the other ranks' GPUs.
pub struct DeviceEndpoint {
    endpoint: Rc<Endpoint>,
    gpu: Gpu,
    board: Option<Arc<PeerBoard>>,
    communicators: RefCell<HashMap<Vec<usize>, Rc<Communicator>>>,
}

impl DeviceEndpoint {
    /// With a `board`, all ranks are threads that share it and `gpu`. Without, they use NCCL.
    pub fn new(endpoint: &Rc<Endpoint>, gpu: Gpu, board: Option<Arc<PeerBoard>>) -> Self {
        if let Some(board) = &board {
            endpoint.watch(Rc::new(Arc::clone(board)));
        }
        DeviceEndpoint { endpoint: Rc::clone(endpoint), gpu, board, communicators: RefCell::default() }
    }

    /// The rank's GPU.
    pub fn gpu(&self) -> Gpu {
        self.gpu
    }

    /// Whether the other ranks are threads on the same GPU.
    pub fn shares_context(&self) -> bool {
        self.board.is_some()
    }

    /// The group of `ranks`, which include this one. Its members call this together, with equal lists.
    pub fn group(&self, ranks: &[usize]) -> Result<DeviceGroup> {
        let group = Group::new(&self.endpoint, ranks)?;
        let backend = match &self.board {
            _ if ranks.len() == 1 => Backend::Alone,
            Some(board) => Backend::Peer(Arc::clone(board)),
            None => Backend::Nccl(self.communicator(ranks)?),
        };
        Ok(DeviceGroup { endpoint: Rc::clone(&self.endpoint), group, backend })
    }

    fn communicator(&self, ranks: &[usize]) -> Result<Rc<Communicator>> {
        let mut communicators = self.communicators.borrow_mut();
        if !communicators.contains_key(ranks) {
            communicators.insert(ranks.to_vec(), Communicator::connect(&self.endpoint, self.gpu, ranks)?);
        }
        Ok(Rc::clone(&communicators[ranks]))
    }
}

enum Backend {
    Alone,
    Peer(Arc<PeerBoard>),
    Nccl(Rc<Communicator>),
}

/// A group of ranks that exchange GPU memory.
///
/// A rank's collectives, in all its groups, must run one after another: on one stream, or ordered by events.
/// A collective that fails on the GPU leaves garbage, and makes [`Endpoint::check`] fail. So wait for its
/// stream with [`Endpoint::wait`].
pub struct DeviceGroup {
    endpoint: Rc<Endpoint>,
    group: Group,
    backend: Backend,
}

impl DeviceGroup {
    /// This rank's position in the group.
    pub fn member(&self) -> usize {
        self.group.member
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.group.ranks.len()
    }

    /// Whether a collective needs [`DeviceGroup::warm_up`] before it is captured.
    pub fn needs_warm_up(&self) -> bool {
        matches!(self.backend, Backend::Nccl(_))
    }

    /// Makes the connections that `collective` needs, by running it and waiting for `stream`. The members
    /// call this together, outside any capture. It leaves garbage in `output`.
    ///
    /// # Safety
    /// As for [`DeviceGroup::enqueue`]. If this fails, the work is aborted but may not have ended yet.
    pub unsafe fn warm_up(
        &self,
        stream: &Stream,
        collective: &Collective,
        element: Element,
        input: DeviceSlice,
        output: DeviceSlice,
    ) -> Result {
        if !self.needs_warm_up() {
            return Ok(());
        }
        // SAFETY: the caller vouches for the slices.
        unsafe { self.enqueue(stream, collective, element, input, output) }?;
        let awaited = || format!("{} among ranks {:?}", collective.name(), self.group.ranks);
        self.endpoint.wait(awaited, || Ok(stream.is_idle()?.then_some(())))
    }

    /// Enqueues `collective`. All members capture it, or none does. A buffer that it does not use may be empty.
    ///
    /// # Safety
    /// The slices must be memory on this rank's GPU that nothing else writes while the work runs. They and
    /// this group must outlive the work, and every replay of a graph that captures it.
    pub unsafe fn enqueue(
        &self,
        stream: &Stream,
        collective: &Collective,
        element: Element,
        input: DeviceSlice,
        output: DeviceSlice,
    ) -> Result {
        let routes = collective.routes(&self.group, element, input.bytes, output.bytes)?;
        check_buffers(element, input, output)?;
        self.endpoint.check()?;
        let (input, output) = (input.address, output.address);
        let transfer = Transfer { group: &self.group, collective, element, routes, input, output };
        // SAFETY: the routes lie inside the slices, for which the caller vouches.
        unsafe {
            match &self.backend {
                Backend::Alone => {
                    let (send, receive) = (&transfer.routes.sends[0], &transfer.routes.receives[0]);
                    Ok(stream.copy(transfer.source(send), transfer.target(receive), send.bytes.len())?)
                }
                Backend::Peer(board) => board.enqueue(stream, &transfer),
                Backend::Nccl(communicator) => communicator.enqueue(&self.endpoint, stream, &transfer),
            }
        }
    }
}

fn check_buffers(element: Element, input: DeviceSlice, output: DeviceSlice) -> Result {
    let end = |slice: DeviceSlice| slice.address.saturating_add(slice.bytes as Address);
    if input.address.max(output.address) < end(input).min(end(output)) {
        return Err(Error::Invalid("the input and the output overlap".into()));
    }
    if !(input.address | output.address).is_multiple_of(element.bytes() as Address) {
        return Err(Error::Invalid(format!("a buffer is not aligned for {element:?}")));
    }
    Ok(())
}

/// A checked collective between two buffers.
struct Transfer<'a> {
    group: &'a Group,
    collective: &'a Collective,
    element: Element,
    routes: Routes,
    input: Address,
    output: Address,
}

impl Transfer<'_> {
    fn source(&self, route: &Route) -> Address {
        self.input + route.bytes.start as Address
    }

    fn target(&self, route: &Route) -> Address {
        self.output + route.bytes.start as Address
    }
}
