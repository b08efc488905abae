//! Slices, pads, windows and reshapes, whose shards may need elements from other ranks.

use shardstep_sharding::{Choice, Excerpt, Expr, Layout, Run, Side, Span, Transfer};

use super::{builder::Builder, ops::Shard};
use crate::{
    dtype::DType,
    ir::{
        dag::NodeId,
        graph::{Node, op::Slide, reshape::runs, scalar::MapOp},
        local::{LocalOp, clamped, position},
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
                (self.with_halos(input.local, transfer, covered), 0.into())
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
        let mut by = vec![Expr::default(); node.shape.len()];
        by[dim] = before.clone();
        let values = self.shifted(node, choice, input, &by);
        let start = &choice.layout.offsets(&node.shape, self.mesh)[dim] - before;
        self.zeros_outside(values, dim, start, &input.shape[dim])
    }

    pub(super) fn excerpts(
        &mut self,
        node: &Node,
        choice: &Choice,
        input: &Shard,
        mut excerpts: Vec<Excerpt>,
    ) -> NodeId {
        if excerpts.len() == 1 || choice.transfer.is_some() {
            return self.shifted(node, choice, input, &excerpts[0].by);
        }
        let firsts = input.layout.offsets(input.shape, self.mesh);
        for excerpt in &mut excerpts {
            excerpt.runs.iter_mut().zip(&firsts).for_each(|(run, first)| run.start = &run.start - first);
        }
        self.copied_into_place(input.local, excerpts, choice.layout.local_shape(&node.shape, self.mesh))
    }

    fn copied_into_place(&mut self, input: NodeId, excerpts: Vec<Excerpt>, shape: Vec<Expr>) -> NodeId {
        let side = |shape: &[Expr]| Side {
            layout: Layout::default(),
            spans: shape.iter().cloned().map(Span::plain).collect(),
        };
        let transfer =
            Transfer { from: side(&self.nodes[input].shape), to: side(&shape), axes: Vec::new(), excerpts };
        self.transfer(input, &transfer, shape)
    }

    /// The input, moved `by` so much in each dimension. Where it has no element, the result is unspecified.
    fn shifted(&mut self, node: &Node, choice: &Choice, input: &Shard, by: &[Expr]) -> NodeId {
        let (shape, own) =
            (choice.layout.local_shape(&node.shape, self.mesh), self.nodes[input.local].shape.clone());
        let moves = |dim: usize| by[dim].known() != Some(0) || own[dim] != shape[dim];
        match &choice.transfer {
            Some(transfer) => self.with_halos(input.local, transfer, shape),
            None if (0..own.len()).all(|dim| !moves(dim) || own[dim].range().0 > 0) => {
                let source = |(dim, at): (usize, Expr)| {
                    if moves(dim) { clamped(&(at - &by[dim]), &own[dim]) } else { at }
                };
                self.view(input.local, shape.clone(), |index| {
                    index.into_iter().enumerate().map(source).collect()
                })
            }
            // An input that may be empty has no edge to repeat, so it is copied into place.
            None => {
                let runs = own.iter().map(|len| Run { start: 0.into(), len: len.clone() }).collect();
                self.copied_into_place(input.local, vec![Excerpt { runs, by: by.into() }], shape)
            }
        }
    }

    pub(super) fn windows(
        &mut self,
        node: &Node,
        choice: &Choice,
        input: &Shard,
        mut slides: Vec<Slide>,
    ) -> NodeId {
        let (shape, mut image) = (choice.layout.local_shape(&node.shape, self.mesh), input.local);
        if let Some(transfer) = &choice.transfer {
            let mut covered = self.nodes[image].shape.clone();
            for (dim, slide) in (1..).zip(&slides) {
                covered[dim] = &shape[dim] * slide.stride + slide.halo();
            }
            image = self.transfer(image, transfer, covered);
            let firsts = choice.layout.offsets(&node.shape, self.mesh);
            for (dim, slide) in (1..).zip(&mut slides) {
                let start = &firsts[dim] * slide.stride - std::mem::take(&mut slide.before);
                image = self.zeros_outside(image, dim, start, &input.shape[dim]);
            }
        }
        self.push(LocalOp::Windows(slides), &[image], shape, node.dtype)
    }

    /// `values`, which lie along `dim` from `start` on, with zeros for those that are not from 0 to below `len`.
    fn zeros_outside(&mut self, values: NodeId, dim: usize, start: Expr, len: &Expr) -> NodeId {
        let (shape, dtype) = (self.nodes[values].shape.clone(), self.nodes[values].dtype);
        let source = start + &position(&shape)[dim];
        let inside = (&source + 1).at_most(len - source).at_least(0);
        let inside = self.push(LocalOp::Index(inside), &[], shape, DType::I64);
        let (inside, zeros) = (self.map(MapOp::Cast, &[inside], DType::Bool), self.constant(0, values));
        self.map(MapOp::Select, &[inside, values, zeros], dtype)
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
