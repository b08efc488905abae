//! Lets attention's backward op add up dK and dV over the heads that share keys (GQA), so that it stores each once.

use shardstep_sharding::Expr;

use super::views::beneath_views;
use crate::ir::{
    dag::NodeId,
    graph::{op::ReduceOp, scalar::MapOp},
    local::{LocalNode, LocalOp, index_along, position, volume},
};

/// With fewer keys in all, the tiles of the sums would not fill a GPU.
const LEAST_KEYS: usize = 1 << 15;

/// Where both gradients are only summed over the last dimension of the heads, gives them the extent 1 in that.
pub(super) fn sum_in_attention(nodes: &mut [LocalNode], readers: &[usize]) {
    let mut reader = vec![0; nodes.len()];
    for (id, node) in nodes.iter().enumerate().filter(|(id, _)| readers[*id] > 0) {
        node.inputs.iter().for_each(|&input| reader[input] = id);
    }
    for id in 0..nodes.len() {
        let Some(dim) = shared_dimension(nodes, id) else { continue };
        // The gradient and its widened form, if it is only summed.
        let summed = |gradient: NodeId| {
            let next = |at: NodeId| (readers[at] == 1 && reader[at] > at).then_some(reader[at]);
            let wide =
                next(gradient).filter(|&at| nodes[at].op == LocalOp::Map(MapOp::Cast)).unwrap_or(gradient);
            let is_wider = nodes[wide].dtype == nodes[gradient].dtype.widened();
            let sum = &nodes[next(wide)?].op;
            (is_wider && matches!(sum, LocalOp::Reduce { op: ReduceOp::Sum, dims } if dims.contains(&dim)))
                .then_some([gradient, wide])
        };
        if let (Some(of_keys), Some(of_values)) = (summed(id + 2), summed(id + 3)) {
            of_keys.into_iter().chain(of_values).for_each(|at| nodes[at].shape[dim] = Expr::from(1));
        }
    }
}

/// The last dimension of the heads, if node `id` is a backward op whose keys repeat along that.
fn shared_dimension(nodes: &[LocalNode], id: NodeId) -> Option<usize> {
    let LocalNode { op: LocalOp::Attention(options, _), inputs, .. } = &nodes[id] else { return None };
    let [groups @ .., members, keys, _] = &nodes[inputs[1]].shape[..] else { return None };
    let along = index_along(groups.len(), members);
    let repeats = |&input: &NodeId| {
        let (_, index) = beneath_views(nodes, input, position(&nodes[input].shape));
        !index.iter().any(|at| at.uses(|var| *var == along))
    };
    let suits = options.is_backward
        && members.known().is_some_and(|count| count > 1)
        && volume(groups.iter().chain([keys])) >= LEAST_KEYS
        && inputs[1..3].iter().chain(options.first_key().map(|at| &inputs[at])).all(repeats);
    suits.then_some(groups.len())
}
