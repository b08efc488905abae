//! The primitive ops. Everything else that a tensor can do is written in these.

use std::sync::Arc;

use shardstep_sharding::{Excerpt, Expr, Layout, Reduction};

use super::{
    custom::Custom,
    scalar::{MapOp, Scalar},
    score::ScoreFunction,
};
use crate::{
    dtype::DType,
    ir::{
        callback::Callback,
        foreign::Foreign,
        loops::{LoopEdge, Looping},
        results::{Arity, ResultType},
    },
};

/// How a reduction combines elements. `Max` and `Min` keep NaN; over nothing they give an infinity,
/// or the end of the integer type's range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ReduceOp {
    Sum,
    Max,
    Min,
}

impl ReduceOp {
    /// What is pending where the reduced dimension is split.
    pub fn reduction(self) -> Reduction {
        match self {
            ReduceOp::Sum => Reduction::Sum,
            ReduceOp::Max => Reduction::Max,
            ReduceOp::Min => Reduction::Min,
        }
    }
}

/// A label for each dimension of a matmul's operands and result, as in an einsum.
/// No list repeats a label, and each label is in at least two lists. One that `out` lacks is summed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Contraction {
    pub lhs: Vec<usize>,
    pub rhs: Vec<usize>,
    pub out: Vec<usize>,
}

/// Flash attention, or its backward op. Neither stores the scores.
///
/// It computes `softmax(scale * q kᵀ) v` for `q [.., queries, d]`, `k [.., keys, d]` and `v [.., keys, dv]`, whose
/// leading dimensions are equal: in grouped-query attention (GQA), `k` and `v` are views that repeat heads. A further
/// input, of `I64` and only those dimensions, may hide the keys before that position. The last inputs are the operands
/// of the [`ScoreFunction`]. The results are the output and the
/// logsumexp of each query's scores. For a query that sees no key, they are zeros and [`Attention::UNSEEN`].
///
/// The backward op takes three more inputs after `v`: the gradient of the output, the logsumexp, and in the shape of
/// that, the dot of each row of the output with its gradient. Its results are the gradients dQ, dK and dV.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Attention {
    /// Query `i` sees only the keys `j <= i + keys - queries`.
    pub causal: bool,
    pub scale: Scalar,
    pub is_backward: bool,
    pub has_first_key: bool,
    pub function: Arc<ScoreFunction>,
}

impl Attention {
    /// Below any real score, yet finite, so that a query that sees no key makes no NaN.
    pub const UNSEEN: f64 = -1e30;
    /// The position of the logsumexp among the results.
    pub const LOGSUMEXP: usize = 1;

    /// How many inputs precede the first keys.
    pub fn float_inputs(&self) -> usize {
        if self.is_backward { 6 } else { 3 }
    }

    /// The position of the first keys among the inputs.
    pub fn first_key(&self) -> Option<usize> {
        self.has_first_key.then_some(self.float_inputs())
    }

    /// That of the function's first operand.
    pub fn first_operand(&self) -> usize {
        self.float_inputs() + usize::from(self.has_first_key)
    }

    /// The results, for inputs of these shapes and this type.
    pub fn results(&self, [q, k, v]: [&[Expr]; 3], dtype: DType) -> Vec<ResultType> {
        let rows_of = |width: Expr| [&q[..q.len() - 1], &[width]].concat();
        match self.is_backward {
            true => [q, k, v].map(|shape| (shape.to_vec(), dtype)).into(),
            false => vec![(rows_of(v[v.len() - 1].clone()), dtype), (rows_of(1.into()), dtype.widened())],
        }
    }
}

/// An [`Attention`] whose rows are dealt out to the ranks along `axis`. The last leading dimension of each tensor has a
/// position for each rank `r` of `n`, whose row `i` is the row `i * n + r` of the whole.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Ring {
    pub attention: Attention,
    pub axis: usize,
    /// The rows of the whole. Further ones are padding.
    pub queries: Expr,
    pub keys: Expr,
}

/// A matmul in which the rows `starts[g]..ends[g]` belong to group `g`. Its inputs are two factors, and then those two
/// `I64` lists. Each group starts where the one before it ends. Rows after the last group are left out, and their results
/// are unspecified.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Grouping {
    /// `[rows, k]` by `[groups, k, n]` gives `[rows, n]`.
    OfRows,
    /// `[rows, k]` by `[rows, n]` gives `[groups, k, n]`.
    OfSums,
}

/// The part of some rows that is usually in use. It only sets prices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Share(u16);

impl Share {
    pub const ALL: Share = Share(u16::MAX);

    pub fn new(fraction: f64) -> Share {
        Share((fraction * f64::from(u16::MAX)).round() as u16)
    }

    pub fn fraction(self) -> f64 {
        f64::from(self.0) / f64::from(u16::MAX)
    }
}

/// How windows slide along one dimension. Tap `k` of window `i` is the input's `i * stride + k * dilation - before`, or
/// zero where that lies outside the input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Slide {
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    pub before: i64,
}

impl Slide {
    /// From a window's first tap to past its last.
    pub fn span(self) -> usize {
        (self.taps - 1) * self.dilation + 1
    }

    /// How far neighbouring windows overlap.
    pub fn halo(self) -> usize {
        self.span().saturating_sub(self.stride)
    }

    pub fn source(self, window: &Expr, tap: &Expr) -> Expr {
        window * self.stride + tap * self.dilation - self.before
    }
}

/// What a node of the traced graph does. The node holds the result's shape and type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    Input(usize),
    /// The same value at every position.
    Const(Scalar),
    /// A size as a 0-d `I64`.
    Size(Expr),
    /// `0, 1, 2, ..` as a 1-d `I64`.
    Iota,
    /// All operands have the node's shape.
    Map(MapOp),
    /// For each dimension of the result, the input's dimension, or `None` where the input is repeated.
    /// Input dimensions that are left out have size 1. This transposes, broadcasts and squeezes.
    Arrange(Vec<Option<usize>>),
    /// The same elements in row-major order.
    Reshape,
    /// Position `i` of `dim` is the input's `start + i * step`.
    Slice {
        dim: usize,
        start: Expr,
        step: usize,
    },
    /// Position `i` of `dim` is the input's `i - before`, or zero where that lies outside the input.
    Pad {
        dim: usize,
        before: Expr,
    },
    /// Boxes of the input, each in another place. They do not overlap there, and all else is unspecified.
    Shifted(Vec<Excerpt>),
    /// The input, backwards along `dim`.
    Flip {
        dim: usize,
    },
    /// The windows of an input `[batch, positions.., rest.., channels]`, with a slide for each dimension of positions, as
    /// `[batch, windows.., rest.., taps.., channels]`. This is im2col.
    Windows(Vec<Slide>),
    Concat {
        dim: usize,
    },
    /// The first input, with the second in its place from `start` along `dim`.
    Update {
        dim: usize,
        start: Expr,
    },
    /// Removes `dims`, which are sorted. The type is `F32`, `F64`, `I32` or `I64`.
    Reduce {
        op: ReduceOp,
        dims: Vec<usize>,
    },
    /// The operands have one type, not `Bool`. Half floats accumulate in `f32`, and the result has either type.
    Contract(Contraction),
    Grouped(Grouping, Share),
    /// The input, a 0-d `I64`. From here on, this size has that value, or the nearest in its range.
    /// It runs even if nothing uses its result.
    SetSize(usize),
    /// The start of the first input, a rising list of positions, which is as long as a size from the data. Element `i`
    /// of the second input is how many are at most `i`. No earlier node has that size.
    Selection,
    /// A table, with `dim` replaced by the dimensions of an `I64` index. One out of range is a fault.
    /// An index with all the dimensions of the result chooses for each element by itself, as in a gather.
    Take {
        dim: usize,
    },
    /// A target, in which slice `j` of the third input replaces that at `index[j]` along `dim`, or is added to it, in order.
    /// The index is the second input, of `I64`. It is 1-d, or has the shape of the third input and so a position for
    /// each element. The types of sums are those of `Reduce`.
    Scatter {
        dim: usize,
        adds: bool,
    },
    /// Running sums along `dim`. The types are those of `Reduce`.
    Cumsum {
        dim: usize,
    },
    /// Pairs `[.., count, 2]` of `I64`, in rising order along `count`: by their first numbers, and then by their second.
    Sort,
    Attention(Attention),
    Ring(Box<Ring>),
    /// The result at this position of the input, an op that has [several](crate::ir::results).
    Projection(usize),
    /// The input, on another stage of a pipeline, or on all for `None`.
    SendRecv {
        from: usize,
        to: Option<usize>,
    },
    /// The input, split along `dim` over the named mesh axis, or whole on that axis for `None`.
    Place {
        axis: String,
        dim: Option<usize>,
        /// Whether the split also binds all that is computed from the result.
        lasts: bool,
    },
    /// The first input, lying as the second does. That is an [`Op::Input`], whose values are not read.
    Like,
    /// Each rank's shard of the input in the layout `from`, as its shard of the result in the layout `to`.
    /// A local tensor passes for a replicated one.
    Relabel {
        from: Layout,
        to: Layout,
        kind: Relabel,
    },
    /// An all-to-all of local pieces `[ranks, rows, ..]`, of which only the first elements travel, and the others are
    /// unspecified. The second input, of `I64`, has their counts: for each receiver, and then for each sender.
    Route {
        axis: usize,
        usual: Share,
    },
    Custom(Arc<Custom<Op>>),
    /// It works on shards, and so stands only within the function of a `Custom`.
    Foreign(Box<Foreign>),
    /// The input, as a function on the host leaves it. It runs even if nothing uses its result.
    Host(Callback),
    Loop(LoopEdge),
}

impl Op {
    pub fn zeros(dtype: DType) -> Op {
        Op::Const(Scalar::zero(dtype))
    }
}

impl Looping for Op {
    fn edge(&self) -> Option<LoopEdge> {
        if let Op::Loop(edge) = *self { Some(edge) } else { None }
    }
}

impl Arity for Op {
    fn is_producer(&self) -> bool {
        match self {
            Op::Custom(custom) => custom.results.len() > 1,
            _ => matches!(self, Op::Attention(_) | Op::Ring(_) | Op::Foreign(_)),
        }
    }

    fn picks(&self) -> Option<usize> {
        if let Op::Projection(result) = *self { Some(result) } else { None }
    }
}

/// Why a tensor's layout is fixed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Relabel {
    Place,
    ToLocal,
    ToGlobal,
    /// Either end of a collective on local tensors.
    Collective,
}
