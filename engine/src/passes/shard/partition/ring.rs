//! A [`Ring`] on one rank. Its queries stay, and meet each rank's stripe of keys and values as those go round.

use shardstep_sharding::{Expr, Role};

use super::builder::Builder;
use crate::{
    dtype::DType,
    ir::{
        dag::NodeId,
        graph::{op::Ring, scalar::MapOp},
        local::{
            Exchange, LocalOp, Parcel, Pattern, Pieces, Spot, broadcast_view, index_along, live_span,
            storage, volume,
        },
    },
};

/// One stripe of keys, as this rank meets it.
struct Turn {
    /// How many ranks back its owner is.
    distance: usize,
    inputs: Vec<NodeId>,
    reach: Expr,
}

impl Builder<'_> {
    /// This rank's stripe of each result.
    pub(super) fn ring(&mut self, ring: &Ring, inputs: &[NodeId]) -> Vec<NodeId> {
        if ring.attention.is_backward { self.backward(ring, inputs) } else { self.forward(ring, inputs) }
    }

    /// The output so far and that of the next turn are merged by their shares of the softmax, which follow from the
    /// logsumexp of each.
    fn forward(&mut self, ring: &Ring, inputs: &[NodeId]) -> Vec<NodeId> {
        let (dtype, mut merged) = (self.nodes[inputs[0]].dtype, Vec::new());
        let wide = dtype.widened();
        self.go_round(ring, inputs, |this, turn| {
            let new = this.attention(&ring.attention, turn.reach, &turn.inputs);
            let [old_out, old_sum] = merged[..] else { return merged.extend(new) };
            let top = this.map(MapOp::Max, &[old_sum, new[1]], wide);
            let weights = [old_sum, new[1]].map(|sum| {
                let below = this.map(MapOp::Sub, &[sum, top], wide);
                this.map(MapOp::Exp, &[below], wide)
            });
            let total = this.map(MapOp::Add, &weights, wide);
            let terms = [(old_out, weights[0]), (new[0], weights[1])].map(|(out, weight)| {
                let (out, share) = (this.cast(out, wide), this.map(MapOp::Div, &[weight, total], wide));
                let share = this.spread(share, this.nodes[out].shape.clone());
                this.map(MapOp::Mul, &[out, share], wide)
            });
            let rise = this.map(MapOp::Log, &[total], wide);
            merged = vec![this.stored_sum(terms), this.stored_sum([top, rise])];
        });
        vec![self.cast(merged[0], dtype), merged[1]]
    }

    /// The dK and dV of a stripe go straight back to its owner, which adds them up.
    fn backward(&mut self, ring: &Ring, inputs: &[NodeId]) -> Vec<NodeId> {
        let (ranks, dim) = (self.mesh.sizes()[ring.axis], self.nodes[inputs[0]].shape.len() - 2);
        let (own_keys, mut totals) = (self.stripe(ring, 0).1, Vec::new());
        self.go_round(ring, inputs, |this, turn| {
            let mut new = this.attention(&ring.attention, turn.reach, &turn.inputs);
            if turn.distance == 0 {
                return totals.extend(new);
            }
            for gradient in &mut new[1..] {
                let mut shape = this.nodes[*gradient].shape.clone();
                shape[dim] = own_keys.clone();
                *gradient = this.rotate(*gradient, ring.axis, ranks - turn.distance, shape);
            }
            for (total, term) in totals.iter_mut().zip(new) {
                let terms = [*total, term].map(|term| this.cast(term, this.nodes[term].dtype.widened()));
                *total = this.stored_sum(terms);
            }
        });
        let finish = |(total, &input): (NodeId, &NodeId)| {
            let (total, shape) = (self.cast(total, self.nodes[input].dtype), self.nodes[input].shape.clone());
            if self.nodes[total].shape == shape { total } else { self.stored(total, shape) }
        };
        totals.into_iter().zip(inputs).map(finish).collect()
    }

    /// Each stripe sets out for the next rank before it is used here.
    fn go_round(&mut self, ring: &Ring, inputs: &[NodeId], mut meet: impl FnMut(&mut Self, Turn)) {
        let ranks = self.mesh.sizes()[ring.axis];
        let mut held = [inputs[1], inputs[2]].map(|own| self.packed(own));
        for distance in 0..ranks {
            let here = held;
            if distance + 1 < ranks {
                held = held.map(|rows| self.rotate(rows, ring.axis, 1, self.nodes[rows].shape.clone()));
            }
            let ((owner, keys), mut inputs) = (self.stripe(ring, distance), inputs.to_vec());
            for (input, rows) in inputs[1..].iter_mut().zip(here) {
                let mut shape = self.nodes[*input].shape.clone();
                let dim = shape.len() - 2;
                shape[dim] = keys.clone();
                *input = self.spread(rows, shape);
            }
            if let Some(first) = ring.attention.first_key() {
                inputs[first] = self.rows_before(inputs[first], &owner, ranks);
            }
            for operand in &mut inputs[ring.attention.first_operand()..] {
                *operand = self.striped_operand(ring, *operand, &owner, &keys);
            }
            let reach = (self.mesh.coord(ring.axis) - owner + &ring.keys - &ring.queries).div_floor(ranks);
            meet(self, Turn { distance, inputs, reach });
        }
    }

    /// The coordinate of the rank that is `distance` back, and how many keys its stripe has besides padding.
    fn stripe(&self, ring: &Ring, distance: usize) -> (Expr, Expr) {
        let ranks = self.mesh.sizes()[ring.axis];
        let (owner, most) =
            ((self.mesh.coord(ring.axis) + (ranks - distance)).modulo(ranks), ring.keys.div_ceil(ranks));
        let keys = if &most * ranks == ring.keys {
            most
        } else {
            (&ring.keys - &owner).div_ceil(ranks).at_least(0).at_most(most)
        };
        (owner, keys)
    }

    /// An operand of the score function, at the `keys` of the stripe of `owner`. Queries that are padding repeat the
    /// last real one, for which the function is defined.
    fn striped_operand(&mut self, ring: &Ring, operand: NodeId, owner: &Expr, keys: &Expr) -> NodeId {
        let (ranks, mut shape) = (self.mesh.sizes()[ring.axis], self.nodes[operand].shape.clone());
        let (row, column) = (shape.len() - 2, shape.len() - 1);
        let has_keys = shape[column].known() != Some(1);
        if has_keys {
            shape[column] = keys.clone();
        }
        let is_padded = ring.queries.div_ceil(ranks) * ranks != ring.queries;
        let last = (&ring.queries - self.mesh.coord(ring.axis) - 1).at_least(0).div_floor(ranks);
        self.view(operand, shape, |mut index| {
            if has_keys {
                index[column] = &index[column] * ranks + owner;
            }
            if is_padded {
                index[row] = index[row].at_most(last);
            }
            index
        })
    }

    /// How many rows of the stripe of `owner` lie before each of `positions`.
    fn rows_before(&mut self, positions: NodeId, owner: &Expr, ranks: usize) -> NodeId {
        let shape = self.nodes[positions].shape.clone();
        let owner = self.push(LocalOp::Index(owner + 1), &[], shape, DType::I64);
        let [zero, one, ranks] = [0, 1, ranks as i64].map(|value| self.constant(value, positions));
        let steps = [(MapOp::Max, zero), (MapOp::Sub, owner), (MapOp::Div, ranks), (MapOp::Add, one)];
        steps.into_iter().fold(positions, |value, (op, other)| self.map(op, &[value, other], DType::I64))
    }

    /// A dense copy of `rows`, without the heads that only repeat others.
    fn packed(&mut self, rows: NodeId) -> NodeId {
        if let Some(&packed) = self.packed.get(&(rows, self.source.within)) {
            return packed;
        }
        let mut shape = self.nodes[rows].shape.clone();
        let heads = shape.len() - 2;
        if let LocalOp::View(map) = &self.nodes[rows].op {
            for (dim, extent) in shape[..heads].iter_mut().enumerate() {
                let along = index_along(dim, extent);
                if !map.iter().any(|index| index.uses(|var| *var == along)) {
                    *extent = extent.at_most(1);
                }
            }
        }
        let distinct = self.view(rows, shape.clone(), |index| index);
        let packed = self.stored(distinct, shape);
        self.packed.insert((rows, self.source.within), packed);
        packed
    }

    fn spread(&mut self, input: NodeId, shape: Vec<Expr>) -> NodeId {
        let view = broadcast_view(&self.nodes[input].shape, &shape);
        self.push(view, &[input], shape, self.nodes[input].dtype)
    }

    /// Sends `input` to the rank that is `by` ahead along `axis`, and gives what arrives, which has `shape`.
    fn rotate(&mut self, input: NodeId, axis: usize, by: usize, shape: Vec<Expr>) -> NodeId {
        let (own, ranks) = (self.mesh.coords(self.rank), self.mesh.sizes()[axis]);
        let parcel = |ahead: usize, shape: &[Expr]| {
            let count = live_span(shape, shape).bind(Role::Coord, &own);
            vec![Parcel { member: (own[axis] + ahead) % ranks, offset: 0, count, room: volume(shape) }]
        };
        let pieces = Pieces::Listed {
            send: parcel(by, &self.nodes[input].shape),
            receive: parcel(ranks - by, &shape),
        };
        let exchange = Exchange { pattern: Pattern::AllToAll, axes: vec![axis], pieces };
        self.push(LocalOp::Exchange(exchange), &[input], shape, self.nodes[input].dtype)
    }

    /// Fusion would otherwise put all additions off to the end, and so keep every turn's terms.
    fn stored_sum(&mut self, terms: [NodeId; 2]) -> NodeId {
        let sum = self.map(MapOp::Add, &terms, self.nodes[terms[0]].dtype);
        self.stored(sum, self.nodes[sum].shape.clone())
    }

    /// `input`, at the start of a buffer of `shape`.
    fn stored(&mut self, input: NodeId, shape: Vec<Expr>) -> NodeId {
        let spot = Spot { offset: 0.into(), strides: storage(&shape).0 };
        self.assemble(vec![(input, spot)], shape)
    }
}
