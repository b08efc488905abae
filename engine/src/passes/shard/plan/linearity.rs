//! The ops that a pending reduction may pass through, without a change to their result.
//!
//! Algebra alone would allow more than floats do. The parts of a sum may be far larger than the sum, or of other signs.
//! So scaling them can overflow, or give infinities that cancel to NaN, where scaling the sum does neither.

use shardstep_sharding::{Linear, Reduction};

use crate::{
    dtype::DType,
    ir::{
        dag::NodeId,
        graph::{
            Graph, Node,
            op::{Op, ReduceOp},
            scalar::MapOp,
        },
    },
};

const SUM: &[Reduction] = &[Reduction::Sum];
const MAX: &[Reduction] = &[Reduction::Max];
const MIN: &[Reduction] = &[Reduction::Min];
/// An op that only moves elements commutes with every reduction.
const ANY: &[Reduction] = &[Reduction::Sum, Reduction::Max, Reduction::Min];

/// A step that `keeps_pending` asks for parts as its results, so it works on parts wherever algebra allows.
pub(super) fn linearity(graph: &Graph, node: &Node, keeps_pending: bool) -> Vec<Linear> {
    let is_exact = !node.dtype.is_float();
    let linear = |operands: &[usize], over| Linear { operands: operands.to_vec(), over };
    let jointly = |over| vec![Linear { operands: (0..node.inputs.len()).collect(), over }];
    let magnitudes = |at: usize| magnitudes(graph, node.inputs[at]);
    match node.op {
        Op::Arrange(_) | Op::Reshape | Op::Slice { .. } | Op::Place { .. } => jointly(ANY),
        Op::Pad { .. } | Op::Shifted(_) | Op::Concat { .. } | Op::Update { .. } | Op::Flip { .. } => {
            jointly(ANY)
        }
        Op::Map(MapOp::Select) => vec![linear(&[1, 2], ANY)],
        // Bools are summed as bytes, which is right only while at most one rank has `true`.
        Op::Map(_) if node.dtype == DType::Bool => Vec::new(),
        // Its range is so narrow that adding in another order overflows in practice.
        Op::Map(MapOp::Add | MapOp::Sub) if node.dtype == DType::F16 => Vec::new(),
        Op::Map(MapOp::Neg | MapOp::Add | MapOp::Sub) | Op::Cumsum { .. } => jointly(SUM),
        Op::Map(MapOp::Max) | Op::Reduce { op: ReduceOp::Max, .. } => jointly(MAX),
        Op::Map(MapOp::Min) | Op::Reduce { op: ReduceOp::Min, .. } => jointly(MIN),
        Op::Reduce { op: ReduceOp::Sum, .. } => jointly(SUM),
        Op::Map(MapOp::Mul) | Op::Contract(_) | Op::Grouped(..) if is_exact || keeps_pending => {
            vec![linear(&[0], SUM), linear(&[1], SUM)]
        }
        Op::Map(MapOp::Mul) => {
            (0..2).filter(|at| magnitudes(1 - at).1 <= 1.0).map(|at| linear(&[at], SUM)).collect()
        }
        Op::Map(MapOp::Div) if !is_exact && (keeps_pending || magnitudes(1).0 >= 1.0) => {
            vec![linear(&[0], SUM)]
        }
        // Parts are twice as large once they are widened, which pays only where a loop goes on to add them up.
        Op::Map(MapOp::Cast) if is_widened_in_loop(graph, node) => vec![linear(&[0], SUM)],
        Op::Take { .. } => vec![linear(&[0], SUM)],
        Op::Scatter { .. } => vec![linear(&[0, 2], SUM)],
        _ => Vec::new(),
    }
}

fn is_widened_in_loop(graph: &Graph, cast: &Node) -> bool {
    graph.loop_in_pass(cast).is_some()
        && graph.nodes[cast.inputs[0]].dtype == DType::BF16
        && cast.dtype == DType::F32
}

/// The least and the greatest absolute value of a node's elements, as far as the graph shows them.
fn magnitudes(graph: &Graph, id: NodeId) -> (f64, f64) {
    let node = &graph.nodes[id];
    match &node.op {
        _ if node.dtype == DType::Bool => (0.0, 1.0),
        Op::Const(value) => (value.to_f64().abs(), value.to_f64().abs()),
        Op::Size(size) => (size.range().0.max(0) as f64, f64::INFINITY),
        Op::Map(MapOp::Sin | MapOp::Cos | MapOp::Tanh | MapOp::Erf) => (0.0, 1.0),
        Op::Arrange(_) | Op::Reshape | Op::Slice { .. } | Op::Place { .. } => {
            magnitudes(graph, node.inputs[0])
        }
        Op::Map(MapOp::Cast) if node.dtype.is_float() => magnitudes(graph, node.inputs[0]),
        _ => (0.0, f64::INFINITY),
    }
}
