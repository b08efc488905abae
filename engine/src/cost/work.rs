//! How much arithmetic an op of the global graph does.

use super::machine::has_tensor_cores;
use shardstep_sharding::Expr;

use crate::ir::graph::{
    Graph, Node,
    op::{Attention, Op},
};

/// Sorting is bound by memory, and takes as long for each number as this much arithmetic.
const SORTING: usize = 2048;

/// The arithmetic that an op does. Fusion makes views and constants free.
pub(crate) fn work_of(graph: &Graph, node: &Node) -> Expr {
    let shapes: Vec<_> = node.inputs.iter().map(|&input| &graph.nodes[input].shape[..]).collect();
    let elements = |shape: &[Expr]| shape.iter().product::<Expr>();
    let attention = |options: &Attention, keys: &Expr| {
        let last = shapes[0].len() - 1;
        // The kernel for dQ and the one for dK and dV both compute the scores and dP.
        let [of_keys, of_values]: [usize; 2] = if options.is_backward { [4, 3] } else { [1, 1] };
        elements(&shapes[0][..last]) * keys * (&shapes[0][last] * of_keys + &shapes[2][last] * of_values)
    };
    match &node.op {
        Op::Input(_) | Op::Const(_) | Op::Size(_) | Op::Iota | Op::SendRecv { .. } | Op::Loop(_) => {
            Expr::default()
        }
        Op::Arrange(_) | Op::Reshape | Op::Slice { .. } | Op::Place { .. } | Op::Projection(_) => {
            Expr::default()
        }
        Op::Like | Op::Relabel { .. } | Op::Custom(_) | Op::Host(_) | Op::SetSize(_) | Op::Selection => {
            Expr::default()
        }
        Op::Shifted(_) | Op::Route { .. } | Op::Flip { .. } | Op::Windows(_) | Op::Foreign(_) => {
            Expr::default()
        }
        Op::Sort => elements(&node.shape) * SORTING,
        Op::Grouped(..) => elements(shapes[0]) * &node.shape[node.shape.len() - 1],
        Op::Map(_) | Op::Pad { .. } | Op::Concat { .. } | Op::Take { .. } | Op::Cumsum { .. } => {
            elements(&node.shape)
        }
        Op::Reduce { .. } | Op::Update { .. } | Op::Scatter { .. } => elements(shapes[shapes.len() - 1]),
        Op::Contract(labels) => {
            let summed = labels.lhs.iter().zip(shapes[0]).filter(|(label, _)| !labels.out.contains(label));
            elements(&node.shape) * summed.map(|(_, size)| size).product::<Expr>()
        }
        Op::Ring(ring) => attention(&ring.attention, &ring.keys),
        Op::Attention(options) => attention(options, &shapes[1][shapes[1].len() - 2]),
    }
}

/// Whether the [`work_of`] an op is done by the tensor cores.
pub(crate) fn uses_tensor_cores(graph: &Graph, node: &Node) -> bool {
    is_matmul(&node.op) && has_tensor_cores(graph.nodes[node.inputs[0]].dtype)
}

/// Whether an op multiplies matrices, which it reads from memory.
pub(crate) fn is_matmul(op: &Op) -> bool {
    matches!(op, Op::Contract(_) | Op::Grouped(..) | Op::Attention(_) | Op::Ring(_))
}
