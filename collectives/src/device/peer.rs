//! The host side of the kernel through which ranks on one host read each other's memory.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use shardstep_device::{Address, Compiler, DeviceMemory, Function, Gpu, Grid, Stream};

use super::{Transfer, status::Status};
use crate::{Element, Error, Reduce, Result, collective::Route, endpoint::Watch};

const THREADS: u32 = 512;
/// A block is added for each this many bytes that a rank reads.
const BYTES_PER_BLOCK: usize = 32 << 10;
/// More than the kernel's `Board` takes.
const BOARD_BYTES: usize = 8 << 10;

/// The causes that the status word can hold.
const ABORTED: u8 = 1;
const TIMED_OUT: u8 = 2;
const OUT_OF_STEP: u8 = 3;
/// In place of a reduction.
const COPY: u8 = u8::MAX;

/// What the threads of a job share on their one GPU, or a process's view of what its group shares. Dropping it
/// waits for their kernels.
pub struct PeerBoard {
    board: Address,
    _memory: Box<dyn Send + Sync>,
    /// The rank in each of the board's seats.
    ranks: Vec<usize>,
    status: Status,
    kernel: Function,
    timeout: Duration,
    most_blocks: usize,
}

impl PeerBoard {
    /// Each rank needs hardware queues of its own, or its kernels could queue behind one that waits for them.
    pub const MOST_RANKS: usize = 16;

    /// A board for `ranks` threads, whose kernels wait for each other for at most `timeout`.
    pub fn new(gpu: &Gpu, ranks: usize, timeout: Duration) -> Result<Self> {
        if !(1..=Self::MOST_RANKS).contains(&ranks) {
            return Err(Error::Other(format!(
                "{ranks} threads cannot share a GPU: at most {} can",
                Self::MOST_RANKS
            )));
        }
        let memory = Self::memory(gpu, timeout)?;
        Self::at(gpu, (memory.address(), Box::new(memory)), (0..ranks).collect(), false, timeout)
    }

    /// The memory of an empty board.
    pub(super) fn memory(gpu: &Gpu, timeout: Duration) -> Result<DeviceMemory> {
        let (memory, stream) = (DeviceMemory::new(gpu, BOARD_BYTES)?, Stream::new(gpu)?);
        // SAFETY: the range is the whole allocation, and freeing that waits for the work.
        unsafe { stream.fill(memory.address(), 0, BOARD_BYTES) }?;
        stream.finish(timeout)?;
        Ok(memory)
    }

    /// The board at an address, which its owner keeps valid. Processes' pieces are `staged`.
    pub(super) fn at(
        gpu: &Gpu,
        (board, owner): (Address, Box<dyn Send + Sync>),
        ranks: Vec<usize>,
        staged: bool,
        timeout: Duration,
    ) -> Result<Self> {
        let capability = gpu.properties().capability;
        let cubin = Compiler::shared(capability)?.compile(&source(staged), capability)?;
        Ok(PeerBoard {
            board,
            _memory: owner,
            status: Status::new(gpu)?,
            kernel: Function::load(gpu, &cubin, "exchange")?,
            timeout,
            // Half of the GPU stays free for the work of the ranks that are being waited for.
            most_blocks: (gpu.properties().multiprocessors / (2 * ranks.len())).max(1),
            ranks,
        })
    }

    fn seat(&self, rank: usize) -> u64 {
        self.ranks.iter().position(|&other| other == rank).unwrap_or(0) as u64
    }

    /// `stages` has that of each member of a group of processes, and none for threads.
    ///
    /// # Safety
    /// The transfer's buffers, the stages and this board must outlive the work. The rank's stage must hold its pieces.
    pub(super) unsafe fn enqueue(&self, stream: &Stream, transfer: &Transfer, stages: &[Address]) -> Result {
        let Transfer { group, routes, .. } = transfer;
        let stage = |member: usize| stages.get(member).copied().unwrap_or(0);
        let mut arguments = vec![
            self.board,
            self.status.address(),
            u64::try_from(self.timeout.as_nanos()).unwrap_or(u64::MAX),
            self.seat(group.ranks[group.member]),
            group.ranks.len() as u64,
            routes.reduce.map_or(COPY.into(), |op| op as u64),
            transfer.element as u64,
            transfer.counts.unwrap_or(0),
            transfer.element.bytes() as u64,
            transfer.input,
            stage(group.member),
        ];
        for (member, pieces) in pieces(transfer).into_iter().enumerate() {
            arguments.extend([group.ranks.get(member).map_or(0, |&rank| self.seat(rank)), stage(member)]);
            arguments.extend(pieces);
        }
        let bytes: usize = routes.receives.iter().map(|route| route.bytes.len()).sum();
        let blocks = bytes.div_ceil(BYTES_PER_BLOCK).clamp(1, self.most_blocks);
        // SAFETY: these are the kernel's parameters. It reads a peer's piece only while that peer's kernel
        // waits, and only if both agree on its size.
        Ok(unsafe { self.kernel.launch(stream, Grid::new(blocks as u32, THREADS), &arguments) }?)
    }
}

/// The last four words of the kernel's `Link` for each member.
fn pieces(transfer: &Transfer) -> [[u64; 4]; PeerBoard::MOST_RANKS] {
    let Transfer { group, collective, element, routes, .. } = transfer;
    let mut hasher = DefaultHasher::new();
    (collective.name(), element, routes.reduce, &group.ranks).hash(&mut hasher);
    let identity = hasher.finish() & 0xffff | 1;
    let tag = |route: &Route| (route.bytes.len() as u64) << 16 | identity;
    let mut links = [[0; 4]; PeerBoard::MOST_RANKS];
    for route in &routes.sends {
        links[route.member][..2].copy_from_slice(&[transfer.source(route), tag(route)]);
    }
    for route in &routes.receives {
        links[route.member][2..].copy_from_slice(&[transfer.target(route), tag(route)]);
    }
    links
}

impl Watch for Arc<PeerBoard> {
    fn check(&self) -> Result {
        let [cause, rank, other, _] = self.status.cause().load(Ordering::Acquire).to_le_bytes();
        let [rank, other] = [rank, other].map(|seat| self.ranks.get(usize::from(seat)).copied().unwrap_or(0));
        match cause {
            0 => Ok(()),
            TIMED_OUT => Err(Error::Timeout {
                rank,
                timeout: self.timeout,
                awaited: format!("rank {other} in a collective on the GPU"),
            }),
            OUT_OF_STEP => Err(Error::OutOfStep {
                rank,
                call: "a collective on the GPU".into(),
                other,
                other_call: "one of another kind or size".into(),
            }),
            _ => Err(Error::Aborted),
        }
    }

    fn abort(&self) {
        // A cause that a kernel has recorded says more, and stops the others just as well.
        let _ = self.status.cause().compare_exchange(0, ABORTED.into(), Ordering::Release, Ordering::Relaxed);
    }
}

/// The kernel's source, after the constants that both sides use.
fn source(staged: bool) -> String {
    use {Element::*, Reduce::*};
    let elements =
        [U8, I32, I64, F16, BF16, F32, F64].map(|element| format!("{element:?} = {}", element as u8));
    let reductions = [Sum, Max, Min].map(|op| format!("{op:?} = {}", op as u8));
    format!(
        "constexpr unsigned IS_STAGED = {staged}, MOST_RANKS = {}, THREADS = {THREADS}, ABORTED = {ABORTED}, TIMED_OUT = {TIMED_OUT}, \
         OUT_OF_STEP = {OUT_OF_STEP}, COPY = {COPY}, {}, {};\n{}static_assert(sizeof(Board) <= {BOARD_BYTES});",
        PeerBoard::MOST_RANKS,
        elements.join(", "),
        reductions.join(", "),
        include_str!("peer.cu")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_compiles_for_ampere_and_hopper() {
        let compiler = Compiler::new(None).unwrap();
        for (capability, staged) in [(80, false), (90, false), (80, true), (90, true)] {
            let cubin =
                compiler.compile(&source(staged), capability).unwrap_or_else(|error| panic!("{error}"));
            assert!(cubin.bytes().windows(14).any(|name| name == b".text.exchange"));
        }
    }
}
