//! The program that both executors run: instructions over buffers with fixed places.

pub(crate) mod blas;
pub(crate) mod choice;
pub(crate) mod control;
pub(crate) mod deadlock;
pub(crate) mod early_reads;
pub(crate) mod gemm;
mod print;
pub(crate) mod regions;
pub(crate) mod slot;
pub(crate) mod tiled;
pub(crate) mod verify;
mod visit;

use std::{ops::Range, sync::Arc};

use shardstep_sharding::Expr;

use self::{
    choice::KernelChoice,
    control::{Control, LoopTest},
    tiled::TiledMatmul,
};
use super::{
    callback::Callback,
    graph::{
        scalar::{MapOp, Scalar},
        score::ScoreFunction,
    },
    kernel::{Access, Axis, BufferId, Def, Kernel, Nest, Value},
    local::{Pattern, Pieces, Window, index_along, volume},
    provenance::Provenance,
    size::{Symbol, is_multiple},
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

/// A tensor inside a buffer. All counts are in elements; a stride of 0 repeats.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Strided {
    pub buffer: BufferId,
    pub offset: Expr,
    pub strides: Vec<usize>,
}

impl Strided {
    /// The element at the variables of `axes`, which run along the first dimensions.
    pub fn at(&self, axes: &[Axis]) -> Access {
        let steps = axes.iter().zip(&self.strides).map(|(axis, &stride)| Expr::from(axis.var) * stride);
        Access { buffer: self.buffer, at: steps.sum::<Expr>() + &self.offset }
    }

    /// Whether its rows are contiguous, and start at multiples of `count` elements.
    pub fn has_aligned_rows(&self, count: usize) -> bool {
        self.has_vectorised_rows(0, count)
    }

    /// Whether all its rows of `width` can be read with aligned, vectorised loads of `count` elements.
    pub fn has_vectorised_rows(&self, width: usize, count: usize) -> bool {
        let [outer @ .., 1] = &self.strides[..] else { return false };
        is_multiple(&self.offset, count) && outer.iter().chain([&width]).all(|n| n.is_multiple_of(count))
    }
}

/// `out = lhs * rhs`, summed over the last `summed` dimensions of `shape`; zeros if those are empty.
/// Each operand has a stride for every dimension of `shape`, which is 0 where it lacks that dimension.
/// `out` has the type of the factors, or the one that they are widened to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Matmul {
    pub shape: Vec<Expr>,
    pub summed: usize,
    pub lhs: Strided,
    pub rhs: Strided,
    /// A whole buffer, so a library may write the padding between an extent and its bound.
    pub out: Strided,
    /// One aligned row, which is added to each of the result.
    pub bias: Option<Strided>,
    /// What is added to the result after that. It lies as `out` does.
    pub addend: Option<Strided>,
}

impl Matmul {
    pub fn new(shape: Vec<Expr>, summed: usize, [lhs, rhs, out]: [Strided; 3]) -> Self {
        Matmul { shape, summed, lhs, rhs, out, bias: None, addend: None }
    }

    /// The same work as a nest, whose dot has the left operand for its vector.
    pub fn as_nest(&self, buffers: &[Buffer]) -> Nest {
        self.nest(buffers[self.out.buffer].dtype, |outer, axes| {
            let [matrix, vector] = [&self.rhs, &self.lhs].map(|tensor| tensor.at(&[outer, &axes].concat()));
            Def::Dot { axes, matrix, vector }
        })
    }

    /// The nest that adds to the product and stores it. `product` gets the loops of the result, and the summed ones.
    pub fn nest(&self, dtype: DType, product: impl FnOnce(&[Axis], Vec<Axis>) -> Def) -> Nest {
        let mut outer = Axis::over(&self.shape);
        let summed = outer.split_off(outer.len() - self.summed);
        let mut defs = vec![product(&outer, summed)];
        for term in self.bias.iter().chain(&self.addend) {
            defs.extend([Def::Load(term.at(&outer)), Def::Map(MapOp::Add, vec![defs.len() - 1, defs.len()])]);
        }
        let stores = vec![(self.out.at(&outer), defs.len() - 1)];
        Nest {
            outer,
            inner: Vec::new(),
            values: defs.into_iter().map(|def| Value { dtype, def }).collect(),
            stores,
        }
    }
}

/// A [`Matmul`] of `[rows, columns, depth]` for each group, over the positions of `dim` from its start to its end.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Grouped {
    pub matmul: Matmul,
    /// The rows or the depth.
    pub dim: usize,
    pub groups: Expr,
    /// How far the two operands and the result move from one group to the next.
    pub steps: [usize; 3],
    pub starts: Strided,
    pub ends: Strided,
    /// A load slot that looks up the rows of the left operand, if there is one.
    pub slots: Vec<Nest>,
}

impl Grouped {
    /// The positions of the three dimensions in the shape.
    pub const ROWS: usize = 0;
    pub const COLUMNS: usize = 1;
    pub const DEPTH: usize = 2;

    /// The work of one group as a nest, and its matrices, whose batch is the groups.
    pub fn tiled(&self, buffers: &[Buffer]) -> Result<(Nest, TiledMatmul), &'static str> {
        let group = Axis { var: index_along(3, &self.groups), extent: self.groups.clone() };
        let mut matmul = self.matmul.clone();
        for (tensor, step) in [&mut matmul.lhs, &mut matmul.rhs, &mut matmul.out].into_iter().zip(self.steps)
        {
            tensor.offset = &tensor.offset + Expr::from(group.var) * step;
        }
        let nest = matmul.as_nest(buffers);
        let shape = TiledMatmul::oriented(&nest, buffers[matmul.lhs.buffer].dtype, false)?;
        // A group may start at any position, which is aligned only if it is a line of its own.
        let are_lines = match self.dim {
            Self::ROWS => shape.left.is_k_major,
            _ => !shape.left.is_k_major && !shape.rights[0].is_k_major,
        };
        match are_lines
            && Axis::points(&shape.batch) == 1
            && Axis::points(&shape.segments) == 1
            && !shape.rows.is_empty()
        {
            true => Ok((nest, TiledMatmul { batch: vec![group], ..shape })),
            false => Err("the rows of the groups are not contiguous"),
        }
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

/// A scan (a running sum) or a scatter-add. It is a pass along `dim` of `input`, in order, for each position
/// in the other dimensions of `shape`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ScanScatter {
    pub shape: Vec<Expr>,
    pub dim: usize,
    pub input: Strided,
    pub out: Strided,
    /// With a scatter, element `j` is added to `out` at `index[j]`. Without, `out` gets the running sum.
    pub scatter: Option<Indices>,
}

/// Where a [`ScanScatter`] adds its elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Indices {
    pub index: Strided,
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

/// What an instruction does.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Action {
    Kernel(Kernel),
    Matmul(Matmul),
    Grouped(Box<Grouped>),
    SetSize(SetSize),
    Attend(Box<Attend>),
    ScanScatter(ScanScatter),
    Collective(Collective),
    Host(HostCall),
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
    /// The message for each fault that an instruction can report.
    pub faults: Vec<String>,
}
