//! Slices, pads and reshapes, whose shards may need elements from other ranks.

use shardstep_sharding::{Choice, Expr, Layout, Side, Span, Transfer};

use super::{builder::Builder, ops::Shard};
use crate::{
    dtype::DType,
    ir::{
        dag::NodeId,
        graph::{Node, reshape::runs, scalar::MapOp},
        local::{LocalOp, position},
    },
};

impl Builder<'_> {
    pub(super) fn slice(
        &mut self,
        node: &Node,
        choice: &Choice,
        input: &Shard,
        (dim, start, step): (usize, &Expr, usize),
    ) -> NodeId {
        let shape = choice.layout.local_shape(&node.shape, self.mesh);
        let (source, start) = match &choice.transfer {
            None => (input.local, start.clone()),
            Some(transfer) => {
                let mut covered = shape.clone();
                covered[dim] = &covered[dim] * step;
                (self.transfer(input.local, transfer, covered), 0.into())
            }
        };
        self.view(source, shape, |mut index| {
            index[dim] = start + &index[dim] * step;
            index
        })
    }

    pub(super) fn pad(
        &mut self,
        node: &Node,
        choice: &Choice,
        input: &Shard,
        dim: usize,
        before: &Expr,
    ) -> NodeId {
        let shape = choice.layout.local_shape(&node.shape, self.mesh);
        let zeros = self.full(0, shape.clone(), node.dtype);
        let len = self.nodes[input.local].shape[dim].clone();
        let values = match &choice.transfer {
            Some(transfer) => self.transfer(input.local, transfer, shape.clone()),
            None if len.range().0 > 0 => self.view(input.local, shape.clone(), |mut index| {
                index[dim] = (&index[dim] - before).at_least(0).at_most(len - 1);
                index
            }),
            // An input that may be empty has no edge to repeat, so it is copied into place.
            None => {
                let spans = |shape: &[Expr]| shape.iter().cloned().map(Span::plain).collect();
                let side = |shape| Side { layout: Layout::default(), spans: spans(shape) };
                let (mut from, to) = (side(&self.nodes[input.local].shape), side(&shape));
                from.spans[dim].origin = before.clone();
                self.transfer(input.local, &Transfer { from, to, axes: Vec::new() }, shape.clone())
            }
        };
        let source = &choice.layout.offsets(&node.shape, self.mesh)[dim] + &position(&shape)[dim] - before;
        let inside = (&source + 1).at_most(&input.shape[dim] - source).at_least(0);
        let inside = self.push(LocalOp::Index(inside), &[], shape, DType::I64);
        let inside = self.map(MapOp::Cast, &[inside], DType::Bool);
        self.map(MapOp::Select, &[inside, values, zeros], node.dtype)
    }

    /// Only the first dimension of a run can be split, and its size does not matter to an index, so the
    /// global shapes serve for shards too.
    pub(super) fn reshape(&mut self, node: &Node, choice: &Choice, input: &Shard) -> NodeId {
        let (shape, runs) =
            (choice.layout.local_shape(&node.shape, self.mesh), runs(input.shape, &node.shape));
        let flatten = |index: Vec<Expr>| -> Vec<Expr> {
            let flat = |flat: Expr, dim: usize| flat * &node.shape[dim] + &index[dim];
            runs.iter().map(|[_, to]| to.clone().fold(Expr::default(), flat)).collect()
        };
        let spread = |flats: Vec<Expr>| {
            let mut index = vec![Expr::default(); input.shape.len()];
            for ([from, _], mut flat) in runs.iter().zip(flats) {
                for dim in from.clone().skip(1).rev() {
                    index[dim] = flat.modulo(&input.shape[dim]);
                    flat = flat.div_floor(&input.shape[dim]);
                }
                index[from.start] = flat;
            }
            index
        };
        let Some(transfer) = &choice.transfer else {
            return self.view(input.local, shape, |index| spread(flatten(index)));
        };
        let merged = |shape: &[Expr], side: usize| {
            runs.iter().map(|run| shape[run[side].clone()].iter().product()).collect()
        };
        let before = self.view(input.local, merged(&self.nodes[input.local].shape, 0), spread);
        let after = self.transfer(before, transfer, merged(&shape, 1));
        self.view(after, shape, flatten)
    }
}
