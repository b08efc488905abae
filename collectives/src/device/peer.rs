//! The host side of the kernel through which threads on one GPU read each other's memory.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use shardstep_device::{Compiler, DeviceMemory, Function, Gpu, Grid, HostMemory, Stream};

use super::Transfer;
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

/// What the ranks of one job share on their one GPU. Dropping it waits for their kernels.
pub struct PeerBoard {
    board: DeviceMemory,
    /// Zero, or why all kernels must stop waiting.
    status: HostMemory,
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
        let cubin = Compiler::shared()?.compile(&source(), gpu.properties().capability)?;
        let (board, stream) = (DeviceMemory::new(gpu, BOARD_BYTES)?, Stream::new(gpu)?);
        // SAFETY: the range is the whole allocation, and freeing that waits for the work.
        unsafe { stream.fill(board.address(), 0, BOARD_BYTES) }?;
        stream.finish(timeout)?;
        Ok(PeerBoard {
            board,
            status: HostMemory::new(gpu, size_of::<AtomicU32>())?,
            kernel: Function::load(gpu, &cubin, "exchange")?,
            timeout,
            // Half of the GPU stays free for the work of the ranks that are being waited for.
            most_blocks: (gpu.properties().multiprocessors / (2 * ranks)).max(1),
        })
    }

    /// # Safety
    /// The transfer's buffers and this board must outlive the work.
    pub(super) unsafe fn enqueue(&self, stream: &Stream, transfer: &Transfer) -> Result {
        let Transfer { group, routes, .. } = transfer;
        let mut arguments = vec![
            self.board.address(),
            self.status.address(),
            u64::try_from(self.timeout.as_nanos()).unwrap_or(u64::MAX),
            group.ranks[group.member] as u64,
            group.ranks.len() as u64,
            routes.reduce.map_or(COPY.into(), |op| op as u64),
            transfer.element as u64,
        ];
        arguments.extend(links(transfer).as_flattened());
        let bytes: usize = routes.receives.iter().map(|route| route.bytes.len()).sum();
        let blocks = bytes.div_ceil(BYTES_PER_BLOCK).clamp(1, self.most_blocks);
        // SAFETY: these are the kernel's parameters. It reads a peer's piece only while that peer's kernel
        // waits, and only if both agree on its size.
        Ok(unsafe { self.kernel.launch(stream, Grid::new(blocks as u32, THREADS), &arguments) }?)
    }

    fn status(&self) -> &AtomicU32 {
        // SAFETY: the memory is aligned and lives as long as `self`, and the host uses it only through this.
        unsafe { AtomicU32::from_ptr(self.status.as_ptr().cast()) }
    }
}

/// The kernel's `Link` for each member.
fn links(transfer: &Transfer) -> [[u64; 5]; PeerBoard::MOST_RANKS] {
    let Transfer { group, collective, element, routes, .. } = transfer;
    let mut hasher = DefaultHasher::new();
    (collective.name(), element, routes.reduce, &group.ranks).hash(&mut hasher);
    let identity = hasher.finish() & 0xffff | 1;
    let tag = |route: &Route| (route.bytes.len() as u64) << 16 | identity;
    let mut links = [[0; 5]; PeerBoard::MOST_RANKS];
    for (link, &rank) in links.iter_mut().zip(&group.ranks) {
        link[0] = rank as u64;
    }
    for route in &routes.sends {
        links[route.member][1..3].copy_from_slice(&[transfer.source(route), tag(route)]);
    }
    for route in &routes.receives {
        links[route.member][3..5].copy_from_slice(&[transfer.target(route), tag(route)]);
    }
    links
}

impl Watch for Arc<PeerBoard> {
    fn check(&self) -> Result {
        let [cause, rank, other, _] = self.status().load(Ordering::Acquire).to_le_bytes();
        match cause {
            0 => Ok(()),
            TIMED_OUT => Err(Error::Timeout {
                rank: rank.into(),
                timeout: self.timeout,
                awaited: format!("rank {other} in a collective on the GPU"),
            }),
            OUT_OF_STEP => Err(Error::OutOfStep {
                rank: rank.into(),
                call: "a collective on the GPU".into(),
                other: other.into(),
                other_call: "one of another kind or size".into(),
            }),
            _ => Err(Error::Aborted),
        }
    }

    fn abort(&self) {
        // A cause that a kernel has recorded says more, and stops the others just as well.
        let _ = self.status().compare_exchange(0, ABORTED.into(), Ordering::Release, Ordering::Relaxed);
    }
}

/// The kernel's source, after the constants that both sides use.
fn source() -> String {
    use {Element::*, Reduce::*};
    let elements =
        [U8, I32, I64, F16, BF16, F32, F64].map(|element| format!("{element:?} = {}", element as u8));
    let reductions = [Sum, Max, Min].map(|op| format!("{op:?} = {}", op as u8));
    format!(
        "constexpr unsigned MOST_RANKS = {}, THREADS = {THREADS}, ABORTED = {ABORTED}, TIMED_OUT = {TIMED_OUT}, \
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
        for capability in [80, 90] {
            let cubin = compiler.compile(&source(), capability).unwrap_or_else(|error| panic!("{error}"));
            assert!(cubin.bytes().windows(14).any(|name| name == b".text.exchange"));
        }
    }
}
