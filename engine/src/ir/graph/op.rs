//! The primitive ops. Everything else that a tensor can do is written in these.

use std::fmt;
use std::sync::Arc;

use shardstep_sharding::{Expr, Layout, Reduction};

use super::custom::Custom;
use crate::{
    dtype::DType,
    ir::{
        callback::Callback,
        loops::{LoopEdge, Looping},
        results::{Arity, ResultType},
    },
};

/// A constant: an integer or a bool as its value, or a float as the bits of an `f64`.
/// It is already rounded to the type of its node.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Scalar {
    Int(i64),
    Float(u64),
}

impl Scalar {
    pub fn float(value: f64) -> Self {
        Scalar::Float(value.to_bits())
    }

    pub fn zero(dtype: DType) -> Self {
        if dtype.is_float() { Scalar::float(0.0) } else { Scalar::Int(0) }
    }

    pub fn to_f64(self) -> f64 {
        match self {
            Scalar::Int(value) => value as f64,
            Scalar::Float(bits) => f64::from_bits(bits),
        }
    }
}

impl fmt::Debug for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Scalar::Int(value) => value.fmt(f),
            Scalar::Float(_) => self.to_f64().fmt(f),
        }
    }
}

/// An elementwise function. Operands have one type, which is also the result's unless stated.
/// Half floats are computed in `f32` and rounded after each op. Integers wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum MapOp {
    Neg,
    Abs,
    // Floats only, up to `Pow`.
    Exp,
    Log,
    Sqrt,
    Sin,
    Cos,
    Tanh,
    Erf,
    Floor,
    Pow,
    /// To the node's type. Floats round to nearest even; a float becomes an integer as by Rust's `as`;
    /// anything but zero is true.
    Cast,
    /// The same bits as the node's type: between `f32` and `i32`, or `f64` and `i64`.
    Bitcast,
    Add,
    Sub,
    Mul,
    /// Integers round down, and give 0 for a divisor of 0.
    Div,
    /// NaN if either operand is.
    Max,
    /// NaN if either operand is.
    Min,
    // Comparisons give `Bool`.
    Eq,
    Lt,
    Le,
    // Bitwise, on integers and bools.
    And,
    Or,
    Xor,
    /// Integers only; the count is taken modulo the width.
    Shl,
    /// As `Shl`, filling with zeros.
    Shr,
    /// A `Bool`, the value where it is true, and the value where it is false.
    Select,
}

impl MapOp {
    /// Whether this takes many instructions, and so is worth storing rather than repeating.
    pub fn is_transcendental(self) -> bool {
        use MapOp::{Cos, Erf, Exp, Log, Pow, Sin, Tanh};
        matches!(self, Exp | Log | Sin | Cos | Tanh | Erf | Pow)
    }
}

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
/// leading dimensions are equal: in grouped-query attention (GQA), `k` and `v` are views that repeat heads. A last
/// input, of `I64` and only those dimensions, hides the keys before that position. The results are the output and the
/// logsumexp of each query's scores. For a query that sees no key, they are zeros and [`Attention::UNSEEN`].
///
/// The backward op takes three more inputs after `v`: the gradient of the output, the logsumexp, and in the shape of
/// that, the dot of each row of the output with its gradient. Its results are the gradients dQ, dK and dV.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Attention {
    /// Query `i` sees only the keys `j <= i + keys - queries`.
    pub causal: bool,
    pub scale: Scalar,
    pub is_backward: bool,
}

impl Attention {
    /// Below any real score, yet finite, so that a query that sees no key makes no NaN.
    pub const UNSEEN: f64 = -1e30;
    /// The position of the logsumexp among the results.
    pub const LOGSUMEXP: usize = 1;

    /// How many inputs precede the first keys.
    pub fn float_inputs(self) -> usize {
        if self.is_backward { 6 } else { 3 }
    }

    /// The results, for inputs of these shapes and this type.
    pub fn results(self, [q, k, v]: [&[Expr]; 3], dtype: DType) -> Vec<ResultType> {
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
/// `I64` lists. Each group starts where the one before it ends, and together they have all rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Grouping {
    /// `[rows, k]` by `[groups, k, n]` gives `[rows, n]`.
    OfRows,
    /// `[rows, k]` by `[rows, n]` gives `[groups, k, n]`.
    OfSums,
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
    Grouped(Grouping),
    /// The input, a 0-d `I64`. From here on, this size has that value, or the nearest in its range.
    /// It runs even if nothing uses its result.
    SetSize(usize),
    /// The start of the first input, a rising list of positions, which is as long as a size from the data. Element `i`
    /// of the second input is how many are at most `i`. No earlier node has that size.
    Selection,
    /// A table, with `dim` replaced by the dimensions of an `I64` index. One out of range is a fault.
    Take {
        dim: usize,
    },
    /// A target, to which slice `j` of the third input is added at `index[j]` along `dim`, in order.
    /// The index is the second input, 1-d `I64`. The types are those of `Reduce`.
    ScatterAdd {
        dim: usize,
    },
    /// Running sums along `dim`. The types are those of `Reduce`.
    Cumsum {
        dim: usize,
    },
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
    Custom(Arc<Custom<Op>>),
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
        matches!(self, Op::Attention(_) | Op::Ring(_))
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
