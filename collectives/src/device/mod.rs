//! Collectives on GPU memory, which are enqueued on a stream and can be captured.

mod nccl;
mod nccl_library;
mod peer;
mod staged;
mod status;

use std::{cell::RefCell, collections::HashMap, rc::Rc, sync::Arc, time::Duration};

pub use nccl_library::find_nccl;
pub use peer::PeerBoard;
use shardstep_device::{Address, DeviceMemory, Gpu, HostMemory, Stream};

use crate::{
    Collective, Element, Endpoint, Error, Reduce, Result,
    collective::{Route, Routes},
    group::Group,
};
use nccl::Communicator;
use staged::Staged;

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
    /// The processes whose groups use the peer kernel, and how long that waits.
    neighbours: (Vec<usize>, Duration),
    backends: RefCell<HashMap<Vec<usize>, Backend>>,
}

impl DeviceEndpoint {
    /// With a `board`, all ranks are threads that share it and `gpu`. Without, they use NCCL, except among
    /// [neighbours](DeviceEndpoint::with_neighbours).
    pub fn new(endpoint: &Rc<Endpoint>, gpu: Gpu, board: Option<Arc<PeerBoard>>) -> Self {
        if let Some(board) = &board {
            endpoint.watch(Rc::new(Arc::clone(board)));
        }
        DeviceEndpoint {
            endpoint: Rc::clone(endpoint),
            gpu,
            board,
            neighbours: Default::default(),
            backends: RefCell::default(),
        }
    }

    /// Lets groups within `neighbours`, the processes on this host, use the peer kernel instead of NCCL.
    #[must_use]
    pub fn with_neighbours(self, neighbours: Vec<usize>, timeout: Duration) -> Self {
        DeviceEndpoint { neighbours: (neighbours, timeout), ..self }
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
        let (group, known) = (Group::new(&self.endpoint, ranks)?, self.backends.borrow().get(ranks).cloned());
        let (is_new, backend) = (known.is_none(), known.map_or_else(|| self.connect(ranks), Ok)?);
        self.backends.borrow_mut().insert(ranks.to_vec(), backend.clone());
        let group = DeviceGroup { endpoint: Rc::clone(&self.endpoint), group, backend };
        if is_new && matches!(group.backend, Backend::Staged(_)) {
            group.test(&self.gpu)?;
        }
        Ok(group)
    }

    fn connect(&self, ranks: &[usize]) -> Result<Backend> {
        let (neighbours, timeout) = &self.neighbours;
        let is_near =
            ranks.len() <= PeerBoard::MOST_RANKS && ranks.iter().all(|rank| neighbours.contains(rank));
        Ok(match &self.board {
            _ if ranks.len() == 1 => Backend::Alone,
            Some(board) => Backend::Peer(Arc::clone(board)),
            None if is_near => {
                Backend::Staged(Rc::new(Staged::connect(&self.endpoint, self.gpu, ranks, *timeout)?))
            }
            None => Backend::Nccl(Communicator::connect(&self.endpoint, self.gpu, ranks)?),
        })
    }
}

#[derive(Clone)]
enum Backend {
    Alone,
    Peer(Arc<PeerBoard>),
    Staged(Rc<Staged>),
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
        matches!(self.backend, Backend::Nccl(_) | Backend::Staged(_))
    }

    /// Whether it heeds the counts that [`DeviceGroup::enqueue_live`] is given.
    pub fn reads_counts(&self) -> bool {
        matches!(self.backend, Backend::Peer(_) | Backend::Staged(_))
    }

    /// Whether its collectives may be captured into the body of a conditional node. NCCL adds events and host nodes.
    pub fn may_repeat_in_graph(&self) -> bool {
        !matches!(self.backend, Backend::Nccl(_))
    }

    /// Adds up a number from each member, which shows that they can reach each other's memory.
    fn test(&self, gpu: &Gpu) -> Result {
        const BYTES: usize = size_of::<i64>();
        let (numbers, stream) = (HostMemory::new(gpu, 2 * BYTES)?, Stream::new(gpu)?);
        let [input, output] =
            [0, BYTES].map(|at| DeviceSlice { address: numbers.address() + at as Address, bytes: BYTES });
        let sum = Collective::AllReduce { op: Reduce::Sum, count: 1 };
        // SAFETY: the memory holds two aligned numbers. The host uses them only while no kernel runs, and freeing
        // them waits for all kernels.
        let found = unsafe {
            numbers.as_ptr().cast::<i64>().write(1 << self.member());
            self.warm_up(&stream, &sum, Element::I64, input, output)?;
            numbers.as_ptr().cast::<i64>().add(1).read()
        };
        if found == (1 << self.size()) - 1 {
            Ok(())
        } else {
            Err(staged::unavailable("a test gave a wrong sum"))
        }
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
        if let Backend::Staged(staged) = &self.backend {
            staged.make_room(&self.transfer(collective, element, input, output, None)?)?;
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
        // SAFETY: the caller vouches for the slices.
        unsafe { self.enqueue_live(stream, collective, element, [input, output], None) }
    }

    fn transfer<'a>(
        &'a self,
        collective: &'a Collective,
        element: Element,
        input: DeviceSlice,
        output: DeviceSlice,
        counts: Option<Address>,
    ) -> Result<Transfer<'a>> {
        let routes = collective.routes(&self.group, element, input.bytes, output.bytes)?;
        check_buffers(element, input, output)?;
        Ok(Transfer {
            group: &self.group,
            collective,
            element,
            routes,
            input: input.address,
            output: output.address,
            counts,
        })
    }

    /// As [`DeviceGroup::enqueue`]. `counts` are `i64`s on the GPU, which are read when the work runs: how many
    /// elements of each piece must go to each member, and then come from each. The rest need not.
    ///
    /// # Safety
    /// The same, for the counts too.
    pub unsafe fn enqueue_live(
        &self,
        stream: &Stream,
        collective: &Collective,
        element: Element,
        [input, output]: [DeviceSlice; 2],
        counts: Option<Address>,
    ) -> Result {
        let transfer = self.transfer(collective, element, input, output, counts)?;
        self.endpoint.check()?;
        // SAFETY: the routes lie inside the slices, for which the caller vouches.
        unsafe {
            match &self.backend {
                Backend::Alone => {
                    let (send, receive) = (&transfer.routes.sends[0], &transfer.routes.receives[0]);
                    Ok(stream.copy(transfer.source(send), transfer.target(receive), send.bytes.len())?)
                }
                Backend::Peer(board) => board.enqueue(stream, &transfer, &[]),
                Backend::Staged(staged) => staged.enqueue(stream, &transfer),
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
    counts: Option<Address>,
}

impl Transfer<'_> {
    fn source(&self, route: &Route) -> Address {
        self.input + route.bytes.start as Address
    }

    fn target(&self, route: &Route) -> Address {
        self.output + route.bytes.start as Address
    }
}
