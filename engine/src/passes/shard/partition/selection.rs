//! A rank's part of a selection, and the counts of all ranks where it is ragged.

use shardstep_sharding::{Cut, Expr, Layout, Ragged, Role};

use super::{builder::Builder, ops::Shard};
use crate::{
    dtype::DType,
    ir::{
        dag::NodeId,
        graph::{Node, op::ReduceOp, scalar::MapOp},
        local::LocalOp,
    },
    passes::global::ragged::symbol_of,
};

impl Builder<'_> {
    pub(super) fn selection(&mut self, node: &Node, layout: &Layout, operands: &[Shard]) -> NodeId {
        if let Some(ragged) = self.mesh.ragged(&node.shape[0]) {
            self.set_counts(ragged, &operands[1]);
        }
        let start = layout.offsets(&node.shape, self.mesh).swap_remove(0);
        self.view(operands[0].local, layout.local_shape(&node.shape, self.mesh), |index| {
            vec![start + &index[0]]
        })
    }

    /// A rank's count is of the positions in its own chunk of what they were selected from.
    fn set_counts(&mut self, Ragged { extent, axis, counts }: &Ragged, totals: &Shard) {
        let Cut { start, len, .. } = Cut::new(&totals.shape[0], self.mesh, *axis);
        let all = self.push(LocalOp::Index(extent.clone()), &[], Vec::new(), DType::I64);
        let mut before = self.constant(0, all);
        for (coord, count) in counts.iter().enumerate() {
            let end = (&start + &len).substitute(&|var| (var.role == Role::Coord).then(|| Expr::from(coord)));
            // A sum of the last total before the end, if there is one.
            let last = self.view(totals.local, vec![end.at_most(1)], |index| vec![&end - 1 + &index[0]]);
            let total = self.push(
                LocalOp::Reduce { op: ReduceOp::Sum, dims: vec![0] },
                &[last],
                Vec::new(),
                DType::I64,
            );
            let total = self.map(MapOp::Min, &[total, all], DType::I64);
            let own = self.map(MapOp::Sub, &[total, std::mem::replace(&mut before, total)], DType::I64);
            if let Some(symbol) = symbol_of(count) {
                self.push(LocalOp::SetSize(symbol), &[own], Vec::new(), DType::I64);
            }
        }
    }
}
