//! The program that both executors run: instructions over buffers with fixed places.

pub(crate) mod blas;
pub(crate) mod choice;
pub(crate) mod control;
pub(crate) mod deadlock;
pub(crate) mod early_reads;
pub(crate) mod gemm;
mod matmul;
mod print;
pub(crate) mod regions;
pub(crate) mod slot;
mod strided;
pub(crate) mod tiled;
pub(crate) mod verify;
mod visit;
pub(crate) mod windows;

use std::{ops::Range, sync::Arc};

use shardstep_sharding::Expr;

use self::{
    choice::KernelChoice,
    control::{Control, LoopTest},
    slot::Slot,
};
pub(crate) use self::{
    matmul::{Groups, Matmul},
    strided::Strided,
};
use super::{
    callback::Callback,
    foreign::Foreign,
    graph::{scalar::Scalar, score::ScoreFunction},
    kernel::{BufferId, Kernel, Nest},
    local::{Pattern, Pieces, Window, volume},
    provenance::Provenance,
    size::Symbol,
};
use crate::dtype::DType;

/// Every place starts at a multiple of this many bytes.
pub(crate) const ALIGNMENT: usize = 256;

/// Where a buffer lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    /// In the caller's block for this input.
    Input(usize),
    /// In the caller's block for this result. Results are the outputs that update no input, in order.
    Result(usize),
    /// At this byte offset in the pool's arena.
    Scratch(usize),
    /// At this byte offset in pinned host memory. Only copies use it.
    Host(usize),
}

impl Place {
    /// The start of the block or the arena that it is in, and its offset from there.
    pub fn block(self) -> (Place, usize) {
        match self {
            Place::Scratch(offset) => (Place::Scratch(0), offset),
            Place::Host(offset) => (Place::Host(0), offset),
            block => (block, 0),
        }
    }
}

/// One tensor, written once. Buffers whose lives do not overlap may share a place.
#[derive(Clone, Debug)]
pub(crate) struct Buffer {
    pub dtype: DType,
    /// In elements, padding included.
    pub len: usize,
    pub place: Place,
    /// The buffer that this one starts as. Both have one place, and its writers change only some elements.
    pub base: Option<BufferId>,
}

impl Buffer {
    pub fn bytes(&self) -> usize {
        self.len.saturating_mul(self.dtype.bytes())
    }

    /// The bytes that it takes in its block or arena.
    pub fn byte_range(&self) -> Range<usize> {
        let start = self.place.block().1;
        start..start.saturating_add(self.bytes())
    }
}

/// Copies an `i64` to `output`, and gives a size that value, or the nearest in its range.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SetSize {
    pub symbol: usize,
    pub input: Strided,
    pub output: BufferId,
}

/// What one pass of flash attention over the scores gives. The backward op takes two, as dQ is a sum over the keys,
/// and dK and dV are sums over the queries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum FlashPass {
    /// The output and the logsumexp.
    Forward,
    Dq,
    DkDv,
}

/// One pass of an [`Attention`](super::graph::op::Attention). Each operand has a stride for each of its own dimensions.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Attend {
    pub pass: FlashPass,
    pub scale: Scalar,
    pub batch: Vec<Expr>,
    pub queries: Expr,
    pub keys: Expr,
    /// Query `i` sees no key after `i + reach`.
    pub reach: Expr,
    pub key_width: usize,
    pub value_width: usize,
    pub q: Strided,
    pub k: Strided,
    pub v: Strided,
    /// The further inputs of the backward op.
    pub given: Option<[Strided; 3]>,
    pub first_key: Option<Strided>,
    pub function: Arc<ScoreFunction>,
    /// Those of the function. Their strides are 0 where they repeat.
    pub operands: Vec<Strided>,
    /// With a mask, what it shows of each tile of scores, as `I32`s.
    pub cover: Option<Strided>,
    /// How many heads in a row share keys and values, if dK and dV are the sums over those; else 1.
    pub summed_heads: usize,
    /// Whole buffers for the results of the pass, as far as they are wanted.
    pub outs: [Option<Strided>; 2],
    /// The load slots that look up the keys and the values of a forward pass, as in a paged cache.
    pub slots: Vec<Nest>,
}

impl Attend {
    /// How many heads in a row meet the same keys and values, as the queries of a group do in GQA.
    pub fn sharers(&self) -> usize {
        let is_shared = |&dim: &usize| {
            let mut tensors = [&self.k, &self.v].into_iter().chain(&self.first_key).chain(&self.cover);
            self.batch[dim].known().is_some() && tensors.all(|tensor| tensor.strides[dim] == 0)
        };
        volume((0..self.batch.len()).rev().take_while(is_shared).map(|dim| &self.batch[dim]))
    }

    /// The buffers of integers that say which keys it reads: the first keys, and the indices of its slots. `None` if a slot computes
    /// its indices.
    pub fn key_lists(&self) -> Option<Vec<BufferId>> {
        let indices = |nest| Some(Slot::of(nest, 1)?.plain_lookup()?[0].buffer);
        self.slots.iter().map(indices).chain(self.first_key.iter().map(|first| Some(first.buffer))).collect()
    }

    /// Whether any result can have an element.
    pub fn has_work(&self) -> bool {
        let has_width =
            self.outs.iter().zip(self.out_widths()).any(|(out, width)| out.is_some() && width > 0);
        has_width && volume(self.batch.iter().chain([self.out_rows()])) > 0
    }

    /// Whether anything but the reach hides keys.
    pub fn hides_keys(&self) -> bool {
        self.first_key.is_some() || self.cover.is_some()
    }

    pub fn out_rows(&self) -> &Expr {
        if self.pass == FlashPass::DkDv { &self.keys } else { &self.queries }
    }

    pub fn out_widths(&self) -> [usize; 2] {
        match self.pass {
            FlashPass::DkDv => [self.key_width, self.value_width],
            FlashPass::Dq => [self.key_width, 0],
            FlashPass::Forward => [self.value_width, 1],
        }
    }
}

/// A scan (a running sum) or a scatter. It is a pass along `dim` of `input`, in order, for each position
/// in the other dimensions of `shape`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ScanScatter {
    pub shape: Vec<Expr>,
    pub dim: usize,
    pub input: Strided,
    pub out: Strided,
    /// With a scatter, element `j` goes to `out` at `index[j]`. Without, `out` gets the running sum.
    pub scatter: Option<Indices>,
}

impl ScanScatter {
    /// The dimensions along which a scatter's index repeats, so that they make up a slice that moves as a whole.
    pub fn slice_dims(&self) -> Vec<usize> {
        let Some(Indices { index: Strided { strides, .. }, .. }) = &self.scatter else { return Vec::new() };
        (0..self.shape.len())
            .filter(|&dim| dim != self.dim && (strides.len() == 1 || strides[dim] == 0))
            .collect()
    }
}

/// Where a [`ScanScatter`] puts its elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Indices {
    /// It has the one dimension of the pass, or all those of the input.
    pub index: Strided,
    /// Whether they are added to what is there. Otherwise they replace it.
    pub adds: bool,
    pub window: Window,
    pub fault: usize,
}

/// A collective between two buffers that do not overlap.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Collective {
    pub pattern: Pattern,
    pub axes: Vec<usize>,
    pub input: BufferId,
    pub output: BufferId,
    pub pieces: Pieces,
    /// Those of [`Pieces::Counted`].
    pub counts: Option<BufferId>,
}

/// Fills `output` with what `callback` makes of `input`. Both hold a tensor of `shape`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct HostCall {
    pub callback: Callback,
    pub shape: Vec<Expr>,
    /// Those of both buffers.
    pub strides: Vec<usize>,
    pub input: BufferId,
    pub output: BufferId,
}

/// A kernel that the compiler has not generated, on whole buffers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ForeignCall {
    pub foreign: Foreign,
    pub operands: Vec<Strided>,
    pub results: Vec<Strided>,
}

/// What an instruction does.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Action {
    Kernel(Kernel),
    Matmul(Matmul),
    SetSize(SetSize),
    Attend(Box<Attend>),
    ScanScatter(ScanScatter),
    Collective(Collective),
    Host(HostCall),
    Foreign(Box<ForeignCall>),
    Control(Control),
}

impl Action {
    pub fn loop_test(&self) -> Option<&LoopTest> {
        if let Action::Control(Control::Test(test)) = self { Some(test) } else { None }
    }

    /// Whether no work may move ahead of it, as it sets a size or decides what runs.
    pub fn is_barrier(&self) -> bool {
        matches!(self, Action::SetSize(_) | Action::Control(_))
    }
}

impl From<Nest> for Action {
    fn from(nest: Nest) -> Self {
        Action::Kernel(Kernel { nests: vec![nest], ..Kernel::default() })
    }
}

/// A queue of instructions, which run in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Stream {
    Main,
    Collectives,
    /// Copies of a whole buffer to the host.
    Offload,
    /// And back.
    Prefetch,
}

/// One step of a program.
#[derive(Clone, Debug)]
pub(crate) struct Instruction {
    pub action: Action,
    pub stream: Stream,
    /// For a copy on a side stream, how many instructions of the main one should pass before its buffers are reused.
    pub beside: usize,
    /// Earlier instructions, on other streams, that must end before this one starts.
    pub after: Vec<usize>,
    pub source: Provenance,
    /// The other ops that it computes, perhaps repeated.
    pub fused: Vec<Provenance>,
    /// Whether it may be replayed from a graph.
    pub is_captured: bool,
    /// What the selection pass has decided.
    pub choice: KernelChoice,
}

impl Instruction {
    /// An instruction on the main stream.
    pub fn new(action: Action, source: Provenance) -> Self {
        Instruction {
            action,
            stream: Stream::Main,
            beside: 0,
            after: Vec::new(),
            source,
            fused: Vec::new(),
            is_captured: true,
            choice: KernelChoice::default(),
        }
    }

    /// Makes this stand for the ops of `other` too.
    pub fn absorb(&mut self, other: &Instruction) {
        self.fused.extend(other.sources().cloned());
    }

    pub fn sources(&self) -> impl Iterator<Item = &Provenance> {
        self.fused.iter().chain([&self.source])
    }

    /// The public ops that it computes, in the order in which they were traced.
    pub fn ops(&self) -> Vec<&'static str> {
        let mut sources: Vec<_> = self.sources().collect();
        sources.sort_by_key(|source| source.call);
        sources.dedup_by_key(|source| source.call);
        sources.into_iter().map(|source| source.op).collect()
    }
}

/// What a rank runs. Its expressions use sizes, and coordinates until [`Program::for_rank`].
#[derive(Clone, Debug, Default)]
pub(crate) struct Program {
    /// What it is, for errors: a step, or such as `an init`.
    pub name: String,
    pub buffers: Vec<Buffer>,
    /// Running them one by one, in this order but for the jumps of loops, respects all streams and edges.
    pub instructions: Vec<Instruction>,
    /// The buffer that each input starts as.
    pub inputs: Vec<BufferId>,
    /// The buffer of each output, and the place where the caller finds it.
    pub outputs: Vec<(BufferId, Place)>,
    pub scratch_bytes: usize,
    pub host_bytes: usize,
    pub symbols: Vec<Symbol>,
    /// For each fault that an instruction can report, what its message says of the index.
    pub faults: Vec<String>,
}
