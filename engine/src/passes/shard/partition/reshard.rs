//! What each step of a reshard does on one rank: an exchange, with views that cut and join its pieces.

use shardstep_sharding::{Cut, Expr, Layout, Move, Reduction, ReshardStep, Role, Transfer, Var};

use super::builder::Builder;
use crate::{
    dtype::DType,
    ir::{
        dag::NodeId,
        graph::{op::ReduceOp, scalar::MapOp},
        local::{Exchange, LocalOp, Pattern, Pieces, live_span, volume},
    },
};

impl Builder<'_> {
    /// Takes `input`, a shard of a tensor of `shape`, through `step`.
    pub fn reshard(&mut self, input: NodeId, shape: &[Expr], step: &ReshardStep) -> NodeId {
        let after = step.to.local_shape(shape, self.mesh);
        let is_ragged = |layout: &Layout, dim: usize| {
            layout.axes(dim).eq([step.axes[0]]) && self.mesh.counts(&shape[dim], step.axes[0]).is_some()
        };
        // Joining pieces by position takes equal chunks.
        let action = match step.action {
            Move::AllGather(join) | Move::AllToAll { join, .. } if is_ragged(&step.from, join) => {
                Move::Exchange
            }
            action => action,
        };
        let mut exchange =
            |pattern, join, cut| self.exchange(input, pattern, &step.axes, (join, cut), &after);
        match action {
            Move::AllGather(dim) => exchange(Pattern::AllGather, Some(dim), None),
            Move::AllToAll { join, cut } => exchange(Pattern::AllToAll, Some(join), Some(cut)),
            Move::AllReduce(op) => self.reduce(input, op, &step.axes, None, &after),
            Move::ReduceScatter(op, dim) => self.reduce(input, op, &step.axes, Some(dim), &after),
            Move::Slice(dim) => {
                let start = Cut::new(&self.nodes[input].shape[dim], self.mesh, step.axes[0]).start;
                self.view(input, after, |mut index| {
                    index[dim] = start + &index[dim];
                    index
                })
            }
            Move::Exchange => self.transfer(input, &Transfer::between(&step.from, &step.to, shape), after),
            Move::Unreduce(Reduction::Sum) => self.zero_on_later_ranks(input, step.axes[0]),
            Move::Unreduce(Reduction::Max | Reduction::Min) => input,
        }
    }

    fn reduce(
        &mut self,
        input: NodeId,
        op: Reduction,
        axes: &[usize],
        cut: Option<usize>,
        after: &[Expr],
    ) -> NodeId {
        let op = match op {
            Reduction::Sum => ReduceOp::Sum,
            Reduction::Max => ReduceOp::Max,
            Reduction::Min => ReduceOp::Min,
        };
        let pattern = if cut.is_some() { Pattern::ReduceScatter(op) } else { Pattern::AllReduce(op) };
        let dtype = self.nodes[input].dtype;
        // The keys of half floats take twice their bytes, so they are used only where they are needed.
        if op == ReduceOp::Sum || !dtype.is_float() || dtype.is_half() && !self.target.loses_nan {
            return self.exchange(input, pattern, axes, (None, cut), after);
        }
        let keys = self.ordered_keys(input, op);
        let winners = self.exchange(keys, pattern, axes, (None, cut), after);
        self.floats_of_keys(winners, dtype)
    }

    /// A collective that joins the chunks of one dimension, cuts another, does both, or neither.
    ///
    /// Padding inside a piece travels with it. So where the pieces are copied anyway, a dimension whose
    /// length varies goes first.
    fn exchange(
        &mut self,
        input: NodeId,
        pattern: Pattern,
        axes: &[usize],
        dims: (Option<usize>, Option<usize>),
        after: &[Expr],
    ) -> NodeId {
        let before = self.nodes[input].shape.clone();
        let varying =
            (0..after.len()).find(|&dim| before[dim].known().is_none() || after[dim].known().is_none());
        let is_inner = |&lead: &usize| {
            dims != (None, None) && after[..lead].iter().chain(&before[..lead]).any(|e| e.bound() > 1)
        };
        let Some(lead) = varying.filter(is_inner) else {
            return self.exchange_in_order(input, pattern, axes, dims, after);
        };
        let swapped = |mut list: Vec<Expr>| {
            list.swap(0, lead);
            list
        };
        let moved = |dim: usize| match dim {
            0 => lead,
            _ if dim == lead => 0,
            _ => dim,
        };
        let dims = (dims.0.map(moved), dims.1.map(moved));
        let input = self.view(input, swapped(before), swapped);
        let output = self.exchange_in_order(input, pattern, axes, dims, &swapped(after.to_vec()));
        self.view(output, after.to_vec(), swapped)
    }

    fn exchange_in_order(
        &mut self,
        input: NodeId,
        pattern: Pattern,
        axes: &[usize],
        (join, cut): (Option<usize>, Option<usize>),
        after: &[Expr],
    ) -> NodeId {
        let (axis, dtype) = (axes[0], self.nodes[input].dtype);
        let mut piece = self.nodes[input].shape.clone();
        let mut sent = input;
        if let Some(dim) = cut {
            piece[dim] = for_member(&after[dim], axis, Role::Receiver);
            sent = self.cut_into_pieces(input, dim, axis);
        }
        let mut received = after.to_vec();
        if let Some(dim) = join {
            piece[dim] = for_member(&piece[dim], axis, Role::Sender);
            received = self.pieces_shape(after, dim, axis);
        }
        let stored = &received[usize::from(join.is_some())..];
        let pieces = Pieces::Pitched { pitch: volume(stored), count: live_span(&piece, stored) };
        let exchange = LocalOp::Exchange(Exchange { pattern, axes: axes.to_vec(), pieces });
        let received = self.push(exchange, &[sent], received, dtype);
        join.map_or(received, |dim| self.join_pieces(received, dim, after))
    }

    /// The shape `[n, piece]` that holds a tensor of `shape` as full chunks of `dim`.
    fn pieces_shape(&self, shape: &[Expr], dim: usize, axis: usize) -> Vec<Expr> {
        let mut pieces = shape.to_vec();
        pieces[dim] = Cut::new(&shape[dim], self.mesh, axis).chunk;
        pieces.insert(0, self.mesh.sizes()[axis].into());
        pieces
    }

    fn cut_into_pieces(&mut self, input: NodeId, dim: usize, axis: usize) -> NodeId {
        let shape = self.nodes[input].shape.clone();
        let cut = Cut::new(&shape[dim], self.mesh, axis);
        let is_ragged = self.mesh.counts(&shape[dim], axis).is_some();
        self.view(input, self.pieces_shape(&shape, dim, axis), |mut index| {
            let member = index.remove(0);
            let start = match is_ragged {
                true => cut.start.substitute(&|var| (var.role == Role::Coord).then(|| member.clone())),
                false => member * cut.chunk,
            };
            let at = start + &index[dim];
            // The padding of a short piece repeats the last element, so that it reads nothing outside.
            index[dim] = if cut.even { at } else { at.at_most((&shape[dim] - 1).at_least(0)) };
            index
        })
    }

    fn join_pieces(&mut self, pieces: NodeId, dim: usize, shape: &[Expr]) -> NodeId {
        let (last, chunk) = (&self.nodes[pieces].shape[0] - 1, self.nodes[pieces].shape[dim + 1].clone());
        self.view(pieces, shape.to_vec(), |mut index| {
            let sender = index[dim].div_floor(&chunk).at_most(last);
            index[dim] = index[dim].modulo(chunk);
            index.insert(0, sender);
            index
        })
    }

    fn zero_on_later_ranks(&mut self, input: NodeId, axis: usize) -> NodeId {
        let (shape, dtype) = (self.nodes[input].shape.clone(), self.nodes[input].dtype);
        let coord = self.push(LocalOp::Index(self.mesh.coord(axis)), &[], shape, DType::I64);
        let is_later = self.map(MapOp::Cast, &[coord], DType::Bool);
        let zero = self.constant(0, input);
        self.map(MapOp::Select, &[is_later, zero, input], dtype)
    }
}

/// `extent` as it is on the sending or the receiving member of the group along `axis`.
fn for_member(extent: &Expr, axis: usize, role: Role) -> Expr {
    extent.substitute(&|var| {
        ((var.role, var.id) == (Role::Coord, axis)).then(|| Var { role, id: 0, ..*var }.into())
    })
}
