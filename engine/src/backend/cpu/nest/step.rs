//! The steps that a nest is interpreted in, each of which works on a tile.

use shardstep_sharding::Expr;

use crate::{
    dtype::DType,
    ir::{
        graph::{
            op::ReduceOp,
            scalar::{MapOp, Scalar},
        },
        kernel::BufferId,
        local::Window,
    },
};

/// A position in a stage's list of steps.
pub(super) type StepId = usize;

/// A linear function of a stage's loop variables: a position in the plan's `numbers`, where its value at the
/// origin is followed by a stride for each axis.
pub(super) type Linear = usize;

/// An element of a buffer. A step may take an operand that is added to the address.
#[derive(Clone, Copy, Debug)]
pub(super) struct Address {
    pub buffer: BufferId,
    pub at: Linear,
}

/// A dot product for each point.
#[derive(Clone, Debug)]
pub(super) struct TileGemv {
    pub matrix: BufferId,
    pub vector: BufferId,
    /// The extent of each summed axis, and its strides in the matrix and the vector.
    pub axes: Vec<(Expr, i64, i64)>,
}

/// What a step does with a tile.
#[derive(Clone, Debug)]
pub(super) enum Work {
    Const(Scalar),
    Linear(Linear),
    /// The totals of an earlier stage.
    Total(usize),
    /// Repeats a value of the outer points for each point of the stage's own axes.
    Spread,
    Load(Address),
    /// The operands are the index and the table's address.
    Lookup {
        buffer: BufferId,
        stride: i64,
        window: Window,
        fault: usize,
    },
    Map(MapOp),
    /// The operands are the addresses of the first elements of the matrix and the vector.
    Dot(TileGemv),
    /// The first operand is the value.
    Store(Address),
    /// Combines the operand into the stage's totals.
    Fold(ReduceOp),
}

/// How often a step runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Level {
    /// Once on each thread, as its value is the same at all points.
    Fixed,
    /// For each tile of the outer axes.
    Rows,
    /// For each tile of the stage's own axes.
    Columns,
}

#[derive(Clone, Debug)]
pub(super) struct TileStep {
    pub work: Work,
    pub dtype: DType,
    pub operands: Vec<StepId>,
    pub level: Level,
    pub register: usize,
}
