//! A [`Transfer`] on one rank: it packs the boxes that others lack, exchanges them, and assembles its own shard.
//!
//! Each rank has other neighbours, so this part of a rank graph is written for given coordinates, as a ring is.

use std::{cmp::Reverse, rc::Rc};

use shardstep_sharding::{Expr, Piece, Run, Transfer};

use super::{
    builder::Builder,
    packing::{Boxes, lens},
};
use crate::{
    dtype::DType,
    ir::{
        dag::NodeId,
        graph::scalar::MapOp,
        local::{Exchange, LocalOp, Pattern, Pieces, Spot, clamped, flat_index, position, storage, volume},
    },
};

/// A shard that is made of more boxes than this is copied together.
const MOST_BOXES: usize = 4;

/// A node that holds a box of a shard, and where that box starts within the shard.
type Part = (NodeId, Vec<Expr>);

impl Builder<'_> {
    /// Takes `input`, this rank's box of the source, to its box of the target, which has the extents `after`.
    pub fn transfer(&mut self, input: NodeId, transfer: &Transfer, after: Vec<Expr>) -> NodeId {
        let (sources, parts) = self.parts(input, transfer);
        self.copied_together(&sources, parts, after)
    }

    /// The same for a transfer that moves only edges. If it can, each reader chooses between the old shard and those, so
    /// that no second shard is stored.
    pub fn with_halos(&mut self, input: NodeId, transfer: &Transfer, after: Vec<Expr>) -> NodeId {
        let (sources, mut parts) = self.parts(input, transfer);
        let room = |part: &Part| volume(&self.nodes[part.0].shape);
        parts.retain(|part| room(part) > 0);
        parts.sort_by_key(|part| Reverse(room(part)));
        let is_fixed =
            |part: &Part| self.nodes[part.0].shape.iter().chain(&part.1).all(|size| size.known().is_some());
        if !(1..=MOST_BOXES).contains(&parts.len())
            || !parts.iter().all(is_fixed)
            || room(&parts[0]) < volume(&after) / 2
        {
            return self.copied_together(&sources, parts, after);
        }
        let mut all = None;
        for (part, starts) in parts {
            let (lens, at) = (self.nodes[part].shape.clone(), position(&after));
            let cut = Vec::from_iter(
                (0..lens.len()).filter(|&dim| starts[dim].known() != Some(0) || lens[dim] != after[dim]),
            );
            let mut index = at.clone();
            cut.iter().for_each(|&dim| index[dim] = clamped(&(&at[dim] - &starts[dim]), &lens[dim]));
            let values = self.view(part, after.clone(), |_| index);
            let depth =
                |&dim: &usize| (&at[dim] - &starts[dim] + 1).at_most(&starts[dim] + &lens[dim] - &at[dim]);
            let inside =
                cut.iter().map(depth).fold(Expr::from(1), |inside, depth| inside.at_most(depth)).at_least(0);
            all = Some(all.map_or(values, |others| {
                let inside = self.push(LocalOp::Index(inside), &[], after.clone(), DType::I64);
                let inside = self.map(MapOp::Cast, &[inside], DType::Bool);
                self.map(MapOp::Select, &[inside, values, others], self.nodes[values].dtype)
            }));
        }
        all.unwrap_or(input)
    }

    /// What the parts of this rank's new box are views of, and those parts.
    fn parts(&mut self, input: NodeId, transfer: &Transfer) -> (Vec<NodeId>, Vec<Part>) {
        let new = || Rc::new(Boxes::new(transfer, self.rank, self.mesh, self.sizes));
        let (boxes, mut sources) =
            (self.boxes.entry(transfer.clone()).or_insert_with(new).clone(), vec![input]);
        let kept = boxes.kept.iter();
        let mut parts = Vec::from_iter(
            kept.map(|Piece { runs, starts }| (self.box_of(input, &boxes.has, runs), starts.clone())),
        );
        if !transfer.axes.is_empty() {
            let received = self.swap(input, &transfer.axes, &boxes);
            sources.push(received);
            for (Piece { runs, starts }, offset) in &boxes.receives.boxes {
                let strides = storage(&lens(runs)).0;
                let at = |index: Vec<Expr>| vec![flat_index(&index, &strides) + *offset];
                parts.push((self.view(received, lens(runs), at), starts.clone()));
            }
        }
        (sources, parts)
    }

    fn copied_together(&mut self, sources: &[NodeId], parts: Vec<Part>, after: Vec<Expr>) -> NodeId {
        let strides = storage(&after).0;
        let spot = |(part, starts): Part| {
            (part, Spot { offset: flat_index(&starts, &strides), strides: strides.clone() })
        };
        let parts = sources
            .iter()
            .map(|&source| self.nothing_of(source))
            .chain(parts.into_iter().map(spot))
            .collect();
        self.assemble(parts, after)
    }

    /// The buffer of received boxes.
    fn swap(&mut self, input: NodeId, axes: &[usize], Boxes { has, sends, receives, .. }: &Boxes) -> NodeId {
        let mut parts = vec![self.nothing_of(input)];
        for (Piece { runs, .. }, offset) in &sends.boxes {
            let spot = Spot { offset: (*offset).into(), strides: storage(&lens(runs)).0 };
            parts.push((self.box_of(input, has, runs), spot));
        }
        let packed = self.assemble(parts, vec![sends.len.into()]);
        let pieces = Pieces::Listed { send: sends.parcels.clone(), receive: receives.parcels.clone() };
        let exchange = Exchange { pattern: Pattern::AllToAll, axes: axes.to_vec(), pieces };
        let shape = vec![receives.len.into()];
        self.push(LocalOp::Exchange(exchange), &[packed], shape, self.nodes[input].dtype)
    }

    /// The box `runs` of `input`, which holds the box `has`.
    fn box_of(&mut self, input: NodeId, has: &[Run], runs: &[Run]) -> NodeId {
        self.view(input, lens(runs), |index| {
            index.iter().zip(runs).zip(has).map(|((i, run), own)| i + &run.start - &own.start).collect()
        })
    }
}
