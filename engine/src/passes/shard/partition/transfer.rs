//! A [`Transfer`] on one rank: it packs the boxes that others lack, exchanges them, and assembles its own shard.
//!
//! Each rank has other neighbours, so this part of a rank graph is written for given coordinates, as a ring is.

use shardstep_sharding::{Expr, Run, Runs, Traffic, Transfer};

use super::builder::Builder;
use crate::ir::{
    dag::NodeId,
    local::{Exchange, LocalOp, Parcel, Pattern, Pieces, Spot, flat_index, live_span, storage, volume},
};

/// Boxes that lie one after another in a buffer.
#[derive(Default)]
struct Packing {
    parcels: Vec<Parcel>,
    boxes: Vec<Runs>,
    len: usize,
}

impl Packing {
    fn add(&mut self, member: usize, runs: Runs) {
        let extents = lens(&runs);
        let room = volume(&extents);
        if room > 0 {
            self.parcels.push(Parcel {
                member,
                offset: self.len,
                room,
                count: live_span(&extents, &extents),
            });
            self.boxes.push(runs);
            self.len += room;
        }
    }
}

fn lens(runs: &[Run]) -> Vec<Expr> {
    runs.iter().map(|run| run.len.clone()).collect()
}

impl Builder<'_> {
    /// Takes `input`, this rank's box of the source, to its box of the target, which has the extents `after`.
    pub fn transfer(&mut self, input: NodeId, transfer: &Transfer, after: Vec<Expr>) -> NodeId {
        let (mesh, own) = (self.mesh, self.mesh.coords(self.rank));
        let (mut sends, mut receives) = (Packing::default(), Packing::default());
        for (member, other) in transfer.partners(self.rank, mesh) {
            transfer.piece(&own, &other, mesh).into_iter().for_each(|runs| sends.add(member, runs));
            transfer.piece(&other, &own, mesh).into_iter().for_each(|runs| receives.add(member, runs));
        }
        let [has, needs] =
            [&transfer.from, &transfer.to].map(|side| side.held(&own, mesh).unwrap_or_default());
        let strides = storage(&after).0;
        let spot = |runs: &[Run]| {
            let steps = runs
                .iter()
                .zip(&needs)
                .zip(&strides)
                .map(|((run, own), &stride)| (&run.start - &own.start) * stride);
            Spot { offset: steps.sum(), strides: strides.clone() }
        };
        let mut parts = vec![self.nothing_of(input)];
        if let Some(kept) = transfer.piece(&own, &own, mesh) {
            parts.push((self.box_of(input, &has, &kept), spot(&kept)));
        }
        if !transfer.axes.is_empty() {
            let received = self.swap(input, &has, transfer, &sends, &receives);
            parts.push(self.nothing_of(received));
            for (parcel, runs) in receives.parcels.iter().zip(&receives.boxes) {
                let strides = storage(&lens(runs)).0;
                let at = |index: Vec<Expr>| vec![flat_index(&index, &strides) + parcel.offset];
                parts.push((self.view(received, lens(runs), at), spot(runs)));
            }
        }
        self.assemble(parts, after)
    }

    /// The buffer of received boxes. All ranks make their buffers as large as the busiest needs them.
    fn swap(
        &mut self,
        input: NodeId,
        has: &[Run],
        transfer: &Transfer,
        sends: &Packing,
        receives: &Packing,
    ) -> NodeId {
        let Traffic { sent, received, .. } =
            transfer.evaluate(&|expr| expr.on_first_rank(self.sizes)).traffic(self.mesh);
        let mut parts = vec![self.nothing_of(input)];
        for (parcel, runs) in sends.parcels.iter().zip(&sends.boxes) {
            let spot = Spot { offset: parcel.offset.into(), strides: storage(&lens(runs)).0 };
            parts.push((self.box_of(input, has, runs), spot));
        }
        let packed = self.assemble(parts, vec![sends.len.max(sent as usize).into()]);
        let pieces = Pieces::Listed { send: sends.parcels.clone(), receive: receives.parcels.clone() };
        let exchange = Exchange { pattern: Pattern::AllToAll, axes: transfer.axes.clone(), pieces };
        let shape = vec![receives.len.max(received as usize).into()];
        self.push(LocalOp::Exchange(exchange), &[packed], shape, self.nodes[input].dtype)
    }

    /// The box `runs` of `input`, which holds the box `has`.
    fn box_of(&mut self, input: NodeId, has: &[Run], runs: &[Run]) -> NodeId {
        self.view(input, lens(runs), |index| {
            index.iter().zip(runs).zip(has).map(|((i, run), own)| i + &run.start - &own.start).collect()
        })
    }
}
