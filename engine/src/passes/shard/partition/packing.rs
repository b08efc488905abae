//! Which boxes of a [`Transfer`] one rank sends, receives and keeps. Equal layers share these.

use shardstep_sharding::{Expr, Mesh, Piece, Run, Runs, Traffic, Transfer};

use crate::ir::local::{Parcel, live_span, volume};

pub(super) struct Boxes {
    /// The rank's box of the source.
    pub has: Runs,
    pub kept: Vec<Piece>,
    pub sends: Packing,
    pub receives: Packing,
}

/// Boxes that lie one after another in a buffer. Those of one member are one parcel.
#[derive(Default)]
pub(super) struct Packing {
    pub parcels: Vec<Parcel>,
    /// Each with its offset.
    pub boxes: Vec<(Piece, usize)>,
    pub len: usize,
}

impl Boxes {
    /// All ranks make their buffers as large as the busiest needs them at these `sizes`.
    pub fn new(transfer: &Transfer, rank: usize, mesh: &Mesh, sizes: &[usize]) -> Self {
        let (own, mut sends, mut receives) = (mesh.coords(rank), Packing::default(), Packing::default());
        for (member, other) in transfer.partners(rank, mesh) {
            sends.add(member, transfer.pieces(&own, &other, mesh));
            receives.add(member, transfer.pieces(&other, &own, mesh));
        }
        let Traffic { sent, received, .. } =
            transfer.evaluate(&|expr| expr.on_first_rank(sizes)).traffic(mesh);
        (sends.len, receives.len) = (sends.len.max(sent as usize), receives.len.max(received as usize));
        let has = transfer.from.held(&own, mesh).unwrap_or_default();
        Boxes { has, kept: transfer.pieces(&own, &own, mesh), sends, receives }
    }
}

impl Packing {
    fn add(&mut self, member: usize, pieces: Vec<Piece>) {
        let (offset, mut count) = (self.len, None);
        for piece in pieces {
            let (extents, start) = (lens(&piece.runs), self.len);
            if volume(&extents) > 0 {
                (self.len, count) =
                    (start + volume(&extents), Some(live_span(&extents, &extents) + (start - offset)));
                self.boxes.push((piece, start));
            }
        }
        self.parcels.extend(count.map(|count| Parcel { member, offset, room: self.len - offset, count }));
    }
}

pub(super) fn lens(runs: &[Run]) -> Vec<Expr> {
    runs.iter().map(|run| run.len.clone()).collect()
}
