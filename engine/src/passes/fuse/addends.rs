//! Lets a large matmul of half floats add a bias and a residual to its result, which saves passes over that.

use shardstep_sharding::Expr;

use super::{
    dot_dims::{DotDims, is_fused},
    policy::stands_apart,
    rewriter::Rewriter,
    views::{StridedView, beneath_views},
};
use crate::ir::{
    dag::NodeId,
    graph::{op::Contraction, scalar::MapOp},
    local::{LocalNode, LocalOp, position, storage},
};

/// Libraries load this many half floats at a time.
const ALIGNED: usize = 8;
/// The matmul runs where the sum is. Moving past more instructions than this would keep its factors for too long.
const MOST_PASSED: usize = 1;

/// What a third or a fourth input of a contraction is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Addend {
    /// One row, for all rows.
    Bias,
    /// It lies as the result does.
    Whole,
}

impl Addend {
    pub fn of(operand: &StridedView, sum: &LocalNode) -> Addend {
        let own = storage(&sum.shape).0;
        let is_alike =
            (0..own.len()).all(|dim| sum.shape[dim].bound() <= 1 || operand.strides[dim] == own[dim]);
        if is_alike { Addend::Whole } else { Addend::Bias }
    }
}

impl Rewriter {
    /// `sum` as a contraction with a further input, if it adds to one that nothing else reads.
    pub fn added_by_matmul(&mut self, sum: &LocalNode, only_reader: &[bool]) -> Option<NodeId> {
        if sum.op != LocalOp::Map(MapOp::Add) || !sum.dtype.is_half() {
            return None;
        }
        let fits = |&side: &usize| {
            let (carrier, other) = (sum.inputs[side], sum.inputs[1 - side]);
            only_reader[side] && self.may_move(carrier) && self.can_add(carrier, other, only_reader[1 - side])
        };
        let side = (0..2).filter(fits).max_by_key(|&side| sum.inputs[side])?;
        let carrier = self.nodes[sum.inputs[side]].clone();
        Some(
            self.push(LocalNode {
                inputs: [&carrier.inputs[..], &[sum.inputs[1 - side]]].concat(),
                ..carrier
            }),
        )
    }

    fn may_move(&self, id: NodeId) -> bool {
        let mut passed = self.nodes[id + 1..].iter().filter(|node| stands_apart(&node.op));
        matches!(self.nodes[id].op, LocalOp::Contract(_)) && passed.nth(MOST_PASSED).is_none()
    }

    fn can_add(&self, carrier: NodeId, other: NodeId, is_only_reader: bool) -> bool {
        let node = &self.nodes[carrier];
        let (LocalOp::Contract(labels), Some(operand)) = (&node.op, StridedView::find(&self.nodes, other))
        else {
            return false;
        };
        let Some(row) = self.row_of(node, labels) else { return false };
        let (kind, own) = (Addend::of(&operand, node), storage(&node.shape).0);
        let is_taken = |&id: &NodeId| {
            StridedView::find(&self.nodes, id).is_none_or(|old| Addend::of(&old, node) == kind)
        };
        let is_aligned = operand
            .offset
            .known()
            .is_some_and(|offset| offset == 0 || (kind == Addend::Bias && offset % ALIGNED as i64 == 0));
        let suits = match kind {
            // Elementwise work that only the sum reads is better fused with that than stored.
            Addend::Whole => {
                let stored = beneath_views(&self.nodes, other, position(&node.shape)).0;
                !is_only_reader || matches!(self.nodes[stored].op, LocalOp::Input(_) | LocalOp::Contract(_))
            }
            Addend::Bias => (0..own.len()).all(|dim| {
                node.shape[dim].bound() <= 1 || operand.strides[dim] == if dim >= row { own[dim] } else { 0 }
            }),
        };
        suits && is_aligned && !node.inputs[2..].iter().any(is_taken)
    }

    /// The first of the last dimensions that one factor gives, if this is a library's matmul with aligned rows.
    fn row_of(&self, node: &LocalNode, labels: &Contraction) -> Option<usize> {
        let dot = DotDims::new(labels, &self.nodes[node.inputs[0]], &self.nodes[node.inputs[1]]);
        let side = dot.free.iter().find(|side| !side.is_empty() && labels.out.ends_with(side))?;
        let is_packed = |labels: &[usize]| {
            let count = dot.extents(labels).iter().product::<Expr>().known();
            count.is_some_and(|count| count > 0 && count % ALIGNED as i64 == 0)
        };
        let follows_data = node.shape.iter().any(|size| self.nodes.is_from_data(size));
        let suits = dot.batch.is_empty()
            && !is_fused(&self.nodes, node, self.processor)
            && is_packed(side)
            && is_packed(&dot.summed);
        (suits && !follows_data).then(|| labels.out.len() - side.len())
    }
}
