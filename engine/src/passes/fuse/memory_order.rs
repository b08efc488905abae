//! Work on transposed tensors, in the order in which those lie in memory. So the images between two convolutions stay
//! channels-last, whatever their shape says.

use shardstep_sharding::Expr;

use super::rewriter::Rewriter;
use crate::ir::{
    dag::NodeId,
    local::{LocalNode, LocalOp, index_along, volume},
};

/// With fewer neighbours, loads are no quicker in one order than in another.
const LEAST_RUN: usize = 8;

impl Rewriter {
    /// The dimension of `node` along which its elements are neighbours in memory. There is none if it is generated or
    /// repeated, and so cheap to read in any order.
    pub(super) fn grain(&self, node: &LocalNode) -> Option<usize> {
        match &node.op {
            LocalOp::Const(_) | LocalOp::Index(_) => None,
            LocalOp::Map(_) if node.inputs.iter().all(|&input| self.grains[input].is_none()) => None,
            LocalOp::View(map) => {
                let (at, input) = (&map[self.grains[node.inputs[0]]?], &self.nodes[node.inputs[0]]);
                let var = |dim: usize| index_along(dim, &node.shape[dim]);
                let moves = |at: &Expr, dim: usize| at.uses(|other| *other == var(dim));
                let long = || (0..node.shape.len()).filter(|&dim| node.shape[dim].bound() > 1);
                if volume(&node.shape) > volume(&input.shape)
                    && long().any(|dim| !map.iter().any(|at| moves(at, dim)))
                {
                    return None;
                }
                long().max_by_key(|&dim| (moves(at, dim), at.stride(&var(dim)) == Some(1)))
            }
            _ => last_long(&node.shape),
        }
    }

    /// A view that stands for `node`, of the same work with its inputs' grain last, if that is not so already.
    pub(super) fn in_memory_order(&mut self, node: &LocalNode) -> Option<NodeId> {
        let mut grains = node.inputs.iter().filter_map(|&input| self.grains[input]);
        let grain = grains.next().filter(|&first| grains.all(|other| other == first))?;
        let all = Vec::from_iter(0..self.nodes[node.inputs[0]].shape.len());
        let reduced = match &node.op {
            LocalOp::Map(_) => &[][..],
            LocalOp::Reduce { dims, .. } if !dims.contains(&grain) => dims,
            _ => return None,
        };
        let order = Vec::from_iter(all.iter().copied().filter(|&dim| dim != grain).chain([grain]));
        let [kept, new_kept] = [&all, &order]
            .map(|dims| Vec::from_iter(dims.iter().copied().filter(|dim| !reduced.contains(dim))));
        let shape = &self.nodes[node.inputs[0]].shape;
        if kept[last_long(&node.shape)?] == grain || shape[grain].bound() < LEAST_RUN {
            return None;
        }
        let shape = new_kept.iter().map(|&dim| shape[dim].clone()).collect();
        let mut op = node.op.clone();
        if let LocalOp::Reduce { dims, .. } = &mut op {
            dims.iter_mut().filter(|dim| **dim > grain).for_each(|dim| *dim -= 1);
        }
        let inputs = node.inputs.iter().map(|&input| self.reorder(input, &all, &order)).collect();
        let moved = self.push(LocalNode { op, inputs, shape, ..node.clone() });
        Some(self.reorder(moved, &new_kept, &kept))
    }
}

fn last_long(shape: &[Expr]) -> Option<usize> {
    shape.iter().rposition(|extent| extent.bound() > 1)
}
