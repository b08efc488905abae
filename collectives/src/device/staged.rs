//! The peer kernel between processes on one host. They share a board, and a stage each for the pieces that they send.

use std::{cell::RefCell, rc::Rc, sync::Arc, time::Duration};

use shardstep_device::{Address, DeviceMemory, ForeignMemory, Gpu, Stream};

use super::{PeerBoard, Transfer};
use crate::{Collective, Element, Endpoint, Error, HostGroup, Piece, Reduce, Result};

/// Stages grow in powers of two from here.
const LEAST_BYTES: usize = 2 << 20;

pub(super) struct Staged {
    gpu: Gpu,
    endpoint: Rc<Endpoint>,
    board: Arc<PeerBoard>,
    /// A party's last are its largest. Graphs may still use the others.
    stages: RefCell<Vec<Stages>>,
}

struct Stages {
    /// The members who share these.
    party: Vec<usize>,
    /// By member.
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
        Ok(Staged { gpu, endpoint: Rc::clone(endpoint), board, stages: RefCell::default() })
    }

    /// Makes the stages large enough for every member's `transfer`. Those who take part call this together.
    pub fn make_room(&self, transfer: &Transfer) -> Result {
        let party = party(transfer);
        let ranks = Vec::from_iter(party.iter().map(|&member| transfer.group.ranks[member]));
        let host = HostGroup::new(&self.endpoint, &ranks)?;
        let (mut most, largest) =
            ([0; size_of::<i64>()], Collective::AllReduce { op: Reduce::Max, count: 1 });
        host.run(&largest, Element::I64, &(sent_span(transfer) as i64).to_ne_bytes(), &mut most)?;
        let bytes = (i64::from_ne_bytes(most) as usize).max(LEAST_BYTES).next_power_of_two();
        if self.addresses(&party, bytes).is_some() {
            return Ok(());
        }
        let own = DeviceMemory::new(&self.gpu, bytes)?;
        let (mut addresses, mut others) = (vec![own.address(); transfer.group.ranks.len()], Vec::new());
        for (&member, key) in party.iter().zip(keys(&host, &own)?) {
            if member != transfer.group.member {
                let other = open(&self.gpu, key)?;
                addresses[member] = other.address();
                others.push(other);
            }
        }
        self.stages.borrow_mut().push(Stages { party, addresses, own, _others: others });
        Ok(())
    }

    /// Those of the largest stages of `party`, if these hold `bytes`.
    fn addresses(&self, party: &[usize], bytes: usize) -> Option<Vec<Address>> {
        let stages = self.stages.borrow();
        let largest = stages.iter().rfind(|stages| stages.party == party)?;
        (largest.own.bytes() >= bytes).then(|| largest.addresses.clone())
    }

    /// # Safety
    /// The transfer's buffers and this must outlive the work.
    pub unsafe fn enqueue(&self, stream: &Stream, transfer: &Transfer) -> Result {
        let stages = self.addresses(&party(transfer), sent_span(transfer));
        let stages = stages.ok_or_else(|| Error::Invalid("a collective was not warmed up".into()))?;
        // SAFETY: the stage holds the pieces, and lasts as long as this does.
        unsafe { self.board.enqueue(stream, transfer, &stages) }
    }
}

/// The members who take part.
fn party(Transfer { group, collective, .. }: &Transfer) -> Vec<usize> {
    match **collective {
        Collective::Send { to: other, .. } | Collective::Receive { from: other, .. } => {
            vec![other.min(group.member), other.max(group.member)]
        }
        _ => (0..group.ranks.len()).collect(),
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
