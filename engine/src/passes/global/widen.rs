//! Gives matmuls of `f16` a result in `f32`, which a cast then rounds.
//!
//! A matmul that is split along its inner dimension leaves a sum pending, whose parts can overflow `f16` where the sum
//! does not. No reduction stays pending through a cast, so the parts are added up in `f32`, as they are on one rank.
//! Where a plan leaves nothing pending, partitioning joins the matmul and its cast again.

use crate::{
    dtype::DType,
    ir::graph::{Graph, Node, op::Op, scalar::MapOp},
};

/// `None` if the graph has no such matmul.
pub(super) fn widen_matmuls(graph: &Graph) -> Option<Graph> {
    let is_narrow =
        |node: &Node| node.dtype == DType::F16 && matches!(node.op, Op::Contract(_) | Op::Grouped(..));
    graph.nodes.iter().any(is_narrow).then(|| {
        graph.rewritten(|new, id| {
            let (node, copy) = (&graph.nodes[id], new.copy(&graph.nodes[id]));
            if !is_narrow(node) {
                return copy;
            }
            new.nodes[copy].dtype = DType::F32;
            new.push(Node { op: Op::Map(MapOp::Cast), inputs: vec![copy], ..node.clone() })
        })
    })
}
