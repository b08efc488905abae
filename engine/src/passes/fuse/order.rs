//! The order in which nodes are fused.

use super::policy::stands_apart;
use crate::ir::{
    dag::NodeId,
    local::{LocalNode, LocalOp, volume},
    prune::Effect,
    results::Arity,
};

/// Work is light beside a tensor that is this many times as large as all of its own.
const LIGHTER: usize = 64;

/// An order of `nodes` in which light reductions and collectives, with what follows from them, wait for the heavy
/// elementwise work after them that does not need them. So the mean of a loss comes after the gradient of the logits,
/// whose nest can then make the loss of each row. No node passes a matmul, and collectives keep their order.
pub(super) fn light_sums_last(nodes: &[LocalNode]) -> Vec<NodeId> {
    // For each node, the end of the heavy work that it may wait for, and its first reader that cannot wait.
    let (mut ends, mut needed_at) = (vec![None; nodes.len()], vec![NodeId::MAX; nodes.len()]);
    let (mut end, mut heaviest) = (nodes.len(), 0);
    for (id, node) in nodes.iter().enumerate().rev() {
        let tensors = node.inputs.iter().chain([&id]);
        let size = tensors.map(|&tensor| volume(&nodes[tensor].shape)).max().unwrap_or(0);
        let is_fixed = node.op.has_effect() || node.op.picks().is_some();
        let may_wait = !is_fixed && (!stands_apart(&node.op) || matches!(node.op, LocalOp::Exchange(_)));
        if may_wait && size < heaviest / LIGHTER && needed_at[id] >= end {
            ends[id] = Some(end);
            continue;
        }
        node.inputs.iter().for_each(|&input| needed_at[input] = id);
        (end, heaviest) =
            if is_fixed || stands_apart(&node.op) { (id, 0) } else { (end, heaviest.max(size)) };
    }
    for (id, node) in nodes.iter().enumerate() {
        let waits = matches!(node.op, LocalOp::Reduce { .. } | LocalOp::Exchange(_))
            || node.inputs.iter().any(|&input| ends[input] > Some(id));
        ends[id] = ends[id].filter(|_| waits);
    }
    let mut order = Vec::from_iter(0..nodes.len());
    order.sort_by_key(|&id| (ends[id].unwrap_or(id), id));
    order
}
