//! The peer kernel between processes on one host. They share a board, and a stage each for the pieces that they send.

use std::{cell::RefCell, rc::Rc, sync::Arc, time::Duration};

use shardstep_device::{Address, DeviceMemory, ForeignMemory, Gpu, Stream};

use super::{PeerBoard, Transfer};
use crate::{Collective, Element, Endpoint, Error, HostGroup, Piece, Reduce, Result};

/// Stages grow in powers of two from here.
const LEAST_BYTES: usize = 2 << 20;

pub(super) struct Staged {
    gpu: Gpu,
    host: HostGroup,
    board: Arc<PeerBoard>,
    /// The last are the largest. Graphs may still use the others.
    stages: RefCell<Vec<Stages>>,
}

struct Stages {
    /// Of each member.
    addresses: Vec<Address>,
    own: DeviceMemory,
    _others: Vec<ForeignMemory>,
}

impl Staged {
    /// The members call this together.
    pub fn connect(endpoint: &Rc<Endpoint>, gpu: Gpu, ranks: &[usize], timeout: Duration) -> Result<Self> {
        let (host, own) = (HostGroup::new(endpoint, ranks)?, PeerBoard::memory(&gpu, timeout)?);
        let key = keys(&host, &own)?[0];
        let memory: (_, Box<dyn Send + Sync>) = match host.member() {
            0 => (own.address(), Box::new(own)),
            _ => open(&gpu, key).map(|first| (first.address(), Box::new(first) as _))?,
        };
        let board = Arc::new(PeerBoard::at(&gpu, memory, ranks.to_vec(), true, timeout)?);
        endpoint.watch(Rc::new(Arc::clone(&board)));
        Ok(Staged { gpu, host, board, stages: RefCell::default() })
    }

    /// Makes the stages large enough for every member's `transfer`. The members call this together.
    pub fn make_room(&self, transfer: &Transfer) -> Result {
        let (mut most, largest) =
            ([0; size_of::<i64>()], Collective::AllReduce { op: Reduce::Max, count: 1 });
        self.host.run(&largest, Element::I64, &(sent_span(transfer) as i64).to_ne_bytes(), &mut most)?;
        let bytes = (i64::from_ne_bytes(most) as usize).max(LEAST_BYTES).next_power_of_two();
        if self.stages.borrow().last().is_some_and(|stages| stages.own.bytes() >= bytes) {
            return Ok(());
        }
        let own = DeviceMemory::new(&self.gpu, bytes)?;
        let others = keys(&self.host, &own)?
            .into_iter()
            .enumerate()
            .filter(|(member, _)| *member != self.host.member());
        let others = others.map(|(_, key)| open(&self.gpu, key)).collect::<Result<Vec<_>>>()?;
        let mut addresses: Vec<_> = others.iter().map(ForeignMemory::address).collect();
        addresses.insert(self.host.member(), own.address());
        self.stages.borrow_mut().push(Stages { addresses, own, _others: others });
        Ok(())
    }

    /// # Safety
    /// The transfer's buffers and this must outlive the work.
    pub unsafe fn enqueue(&self, stream: &Stream, transfer: &Transfer) -> Result {
        let stages = self.stages.borrow();
        let fitting = stages.last().filter(|stages| stages.own.bytes() >= sent_span(transfer));
        let stages = fitting.ok_or_else(|| Error::Invalid("a collective was not warmed up".into()))?;
        // SAFETY: the stage holds the pieces, and lasts as long as this does.
        unsafe { self.board.enqueue(stream, transfer, &stages.addresses) }
    }
}

fn sent_span(transfer: &Transfer) -> usize {
    transfer.routes.sends.iter().map(|route| route.bytes.end).max().unwrap_or(0)
}

/// The key of each member's `memory`.
fn keys(host: &HostGroup, memory: &DeviceMemory) -> Result<Vec<[u8; ForeignMemory::KEY_BYTES]>> {
    let (own, mut all) =
        (memory.share().map_err(unavailable)?, vec![[0; ForeignMemory::KEY_BYTES]; host.size()]);
    let pieces =
        (0..host.size()).map(|member| Piece { offset: member * own.len(), count: own.len() }).collect();
    host.run(&Collective::AllGather { pieces }, Element::U8, &own, all.as_flattened_mut())?;
    Ok(all)
}

fn open(gpu: &Gpu, key: [u8; ForeignMemory::KEY_BYTES]) -> Result<ForeignMemory> {
    ForeignMemory::open(gpu, key).map_err(unavailable)
}

pub(super) fn unavailable(cause: impl std::fmt::Display) -> Error {
    Error::Other(format!("the processes cannot share GPU memory, so run them without peer memory: {cause}"))
}
