//! The rank graph: what one rank computes, with its coordinates as variables in the shapes.

use shardstep_sharding::{Expr, Role, Var};

use super::{
    callback::Callback,
    dag::{Dag, DagNode, NodeId},
    foreign::Foreign,
    graph::{
        op::{Attention, Contraction, Grouping, ReduceOp, Share, Slide},
        scalar::{MapOp, Scalar},
    },
    loops::{LoopEdge, Looping},
    provenance::LoopId,
    prune::Effect,
    results::Arity,
};
use crate::dtype::DType;

pub(crate) type LocalGraph = Dag<LocalOp>;
pub(crate) type LocalNode = DagNode<LocalOp>;

/// The part of an indexed dimension that this rank holds.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Window {
    /// The global position of the first local element.
    pub start: Expr,
    /// How many elements are local. An index outside them reads 0 and writes nothing.
    pub len: Expr,
    /// The global size. An index outside `0..total` is a fault.
    pub total: Expr,
}

/// What a collective does with pieces. `n` is the size of its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pattern {
    /// `[piece]` to `[piece]`.
    AllReduce(ReduceOp),
    /// `[piece]` to `[n, piece]`, by sender.
    AllGather,
    /// `[n, piece]`, by receiver, to `[piece]`.
    ReduceScatter(ReduceOp),
    /// `[n, piece]`, by receiver, to `[n, piece]`, by sender.
    AllToAll,
    /// `[piece]` to nothing. Only this member takes part, by receiving it.
    Send(usize),
    /// Nothing to `[piece]`, from this member.
    Receive(usize),
}

impl Pattern {
    pub fn name(self) -> &'static str {
        match self {
            Pattern::AllReduce(_) => "all-reduce",
            Pattern::AllGather => "all-gather",
            Pattern::ReduceScatter(_) => "reduce-scatter",
            Pattern::AllToAll => "all-to-all",
            Pattern::Send(_) => "send",
            Pattern::Receive(_) => "receive",
        }
    }
}

/// The part of a buffer that goes to one member of a group, or comes from it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Parcel {
    pub member: usize,
    pub offset: usize,
    /// The elements that must travel. More may, up to `room`.
    pub count: Expr,
    pub room: usize,
}

/// Where the pieces of a collective lie in its buffers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pieces {
    /// Where a buffer holds a piece per member, piece `i` starts at element `i * pitch`. `count` elements
    /// must go from `Role::Sender` to `Role::Receiver`, and up to `pitch` may.
    Pitched { pitch: usize, count: Expr },
    /// The same for an all-to-all that has a second input, with the counts of [`Op::Route`](super::graph::op::Op::Route).
    Counted { pitch: usize, count: Expr, usual: Share },
    /// One rank's own pieces of an all-to-all. The other members get nothing.
    Listed { send: Vec<Parcel>, receive: Vec<Parcel> },
}

impl Pieces {
    /// Each count, and the most that it can be.
    pub fn counts(&self) -> Vec<(&Expr, usize)> {
        match self {
            Pieces::Pitched { pitch, count } | Pieces::Counted { pitch, count, .. } => vec![(count, *pitch)],
            Pieces::Listed { send, receive } => {
                send.iter().chain(receive).map(|p| (&p.count, p.room)).collect()
            }
        }
    }
}

/// A collective.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Exchange {
    pub pattern: Pattern,
    /// The mesh axes along which the group extends, in rising order. Its members are in rank order.
    pub axes: Vec<usize>,
    pub pieces: Pieces,
}

/// Where a tensor is stored within another's buffer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Spot {
    pub offset: Expr,
    pub strides: Vec<usize>,
}

/// What a node of the rank graph does. Ops that share a name with a traced op mean the same.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum LocalOp {
    Input(usize),
    Const(Scalar),
    /// An `I64` that is a function of the element's [`position`].
    Index(Expr),
    Map(MapOp),
    /// For each dimension of the input, the index to read, as a function of the element's [`position`].
    View(Vec<Expr>),
    /// No nest computes it. Each of its readers gets views of the input in its place.
    Windows(Vec<Slide>),
    Concat {
        dim: usize,
    },
    Update {
        dim: usize,
        start: Expr,
    },
    Reduce {
        op: ReduceOp,
        dims: Vec<usize>,
    },
    /// Fusion may give it one or two more inputs of the result's shape, which are added to that.
    Contract(Contraction),
    /// The groups may leave out rows at both ends, whose results are unspecified.
    Grouped(Grouping, Share),
    SetSize(usize),
    Take {
        dim: usize,
        window: Window,
    },
    Scatter {
        dim: usize,
        adds: bool,
        window: Window,
    },
    Cumsum {
        dim: usize,
    },
    /// If it is causal, query `i` sees the keys up to `i` plus this.
    /// Once it is prepared for fusion, an attention with a mask has the cover of that as its last input.
    Attention(Attention, Expr),
    Projection(usize),
    Exchange(Exchange),
    Host(Callback),
    Foreign(Box<Foreign>),
    /// Each input at its spot. The other elements are unspecified.
    Assemble(Vec<Spot>),
    Loop(LoopEdge),
    /// A whole loop, once its body is a graph of its own. The inputs are those of that graph: the first value of each
    /// carried tensor, and then all else that the body reads. The results are the last values.
    Outlined(LoopId),
}

impl Looping for LocalOp {
    fn edge(&self) -> Option<LoopEdge> {
        if let LocalOp::Loop(edge) = *self { Some(edge) } else { None }
    }
}

impl Effect for LocalOp {
    fn has_effect(&self) -> bool {
        matches!(
            self,
            LocalOp::Host(_)
                | LocalOp::SetSize(_)
                | LocalOp::Outlined(_)
                | LocalOp::Loop(LoopEdge::Pause)
                | LocalOp::Exchange(Exchange { pattern: Pattern::Send(_), .. })
                // Other ranks may need what this one sends, even if it receives nothing.
                | LocalOp::Exchange(Exchange { pieces: Pieces::Listed { .. }, .. })
        )
    }
}

impl Arity for LocalOp {
    fn is_producer(&self) -> bool {
        matches!(self, LocalOp::Attention(..) | LocalOp::Foreign(_) | LocalOp::Outlined(_))
    }

    fn picks(&self) -> Option<usize> {
        if let LocalOp::Projection(result) = *self { Some(result) } else { None }
    }
}

/// The node of `dtype` that `wide` is an exact cast of, if there is one.
pub(crate) fn widened_from(nodes: &[LocalNode], wide: NodeId, dtype: DType) -> Option<NodeId> {
    let LocalNode { op: LocalOp::Map(MapOp::Cast), inputs, dtype: found, .. } = &nodes[wide] else {
        return None;
    };
    Some(inputs[0]).filter(|&narrow| nodes[narrow].dtype == dtype && *found == dtype.widened())
}

/// Variable `id` of role `Index`, running along `extent`. Unless the extent is constant, the variable never
/// folds to 0, so what reads through it stays inside a loop that may turn out empty.
pub(crate) fn index_along(id: usize, extent: &Expr) -> Var {
    let least = if extent.known().is_some() { 0 } else { 2 };
    Var::below(Role::Index, id, extent.bound().max(least))
}

/// The position of an element in a tensor of `shape`: variable `d` along dimension `d`.
pub(crate) fn position(shape: &[Expr]) -> Vec<Expr> {
    shape.iter().enumerate().map(|(d, extent)| index_along(d, extent).into()).collect()
}

/// The view that gives a tensor of shape `own` in `shape`, repeated along each dimension in which it has at most one element.
pub(crate) fn broadcast_view(own: &[Expr], shape: &[Expr]) -> LocalOp {
    let index = position(shape).into_iter().zip(own);
    LocalOp::View(index.map(|(at, extent)| if extent.bound() > 1 { at } else { 0.into() }).collect())
}

/// The position within `len` that is nearest to `at`.
pub(crate) fn clamped(at: &Expr, len: &Expr) -> Expr {
    at.at_most(len - 1).at_least(0)
}

/// How far the element at `index` lies from the first, in a tensor with these `strides`.
pub(crate) fn flat_index(index: &[Expr], strides: &[usize]) -> Expr {
    index.iter().zip(strides).map(|(i, &stride)| i * stride).sum()
}

/// The most elements that these extents can span.
pub(crate) fn volume<'a>(extents: impl IntoIterator<Item = &'a Expr>) -> usize {
    extents.into_iter().map(Expr::bound).fold(1, usize::saturating_mul)
}

/// How every buffer and every array's shard is laid out: row-major, with room for each extent's bound
/// over all ranks and sizes. Gives the strides and the number of elements.
pub(crate) fn storage(shape: &[Expr]) -> (Vec<usize>, usize) {
    let mut strides = vec![0; shape.len()];
    let mut len = 1usize;
    for (stride, extent) in strides.iter_mut().zip(shape).rev() {
        *stride = len;
        len = len.saturating_mul(extent.bound());
    }
    (strides, len)
}

/// The elements from the first to the last live one, where the `live` extents are stored as a tensor of
/// `shape`; none if an extent is 0.
pub(crate) fn live_span(live: &[Expr], shape: &[Expr]) -> Expr {
    let (strides, len) = storage(shape);
    let last: Expr = live.iter().zip(strides).map(|(extent, stride)| (extent - 1) * stride).sum();
    let any = live.iter().fold(Expr::from(1), |any, extent| any.at_most(extent));
    (last + 1).at_most(any * len).at_least(0)
}
