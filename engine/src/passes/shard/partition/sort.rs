//! Sorting. Each rank sorts its shard. Ranks that split the sorted dimension then merge theirs in pairs, in the rounds of a
//! sorting network, so that none ever holds the whole.

use std::sync::Arc;

use shardstep_sharding::{Expr, Role, Side, Span, Transfer, sorting_network};

use super::{builder::Builder, ops::Shard};
use crate::{
    dtype::DType,
    error::Result,
    ir::{
        dag::NodeId,
        foreign::{Foreign, ForeignKernel, ForeignShard, Shards},
        local::{Exchange, LocalOp, Parcel, Pattern, Pieces, Spot, live_span, storage, volume},
    },
    passes::target::Processor,
};

/// The pairs that a block of a GPU sorts in its shared memory.
const TILE: usize = 2048;

/// What one kernel does to each line of pairs.
#[derive(Clone, Copy)]
enum Pass {
    /// Sorts each run of this length, which is a power of two.
    Sort(usize),
    /// Merges the sorted runs of this length in twos.
    Merge(usize),
    MergeHalves,
}

impl Builder<'_> {
    pub(super) fn sort(&mut self, input: &Shard) -> NodeId {
        let (mut pairs, dim) = (input.local, input.shape.len() - 2);
        let axes = Vec::from_iter(input.layout.axes(dim));
        let (own, ranks) = (self.nodes[pairs].shape.clone(), self.mesh.group_size(&axes));
        if ranks == 1 {
            return self.sort_shard(pairs);
        }
        // The network needs shards of one length, so each is filled up with pairs that come last.
        let len = own[dim].substitute(&|var| (var.role == Role::Coord).then(Expr::default));
        if len != own[dim] {
            let filling = self.full(i64::MAX, with_len(&own, &len - &own[dim]), DType::I64);
            pairs = self.push(
                LocalOp::Concat { dim },
                &[pairs, filling],
                with_len(&own, len.clone()),
                DType::I64,
            );
        }
        pairs = self.sort_shard(pairs);
        for round in sorting_network(ranks) {
            pairs = self.merge_with_partner(pairs, &axes, &round);
        }
        if axes.len() == 1 {
            return self.view(pairs, own, |index| index);
        }
        // Chunks within chunks end elsewhere than these equal ones.
        let side = |shape: &[Expr]| Side {
            layout: input.layout.clone(),
            spans: shape.iter().cloned().map(Span::plain).collect(),
        };
        let (from, to) = (side(&with_len(input.shape, len * ranks)), side(input.shape));
        self.transfer(pairs, &Transfer { from, to, axes: rising(&axes), excerpts: Vec::new() }, own)
    }

    fn sort_shard(&mut self, pairs: NodeId) -> NodeId {
        let shape = &self.nodes[pairs].shape;
        let all = shape[shape.len() - 2].bound().next_power_of_two();
        let run = if let Processor::Gpu(_) = self.target.processor { all.min(TILE) } else { all };
        let merges = (run.ilog2()..all.ilog2()).map(|power| Pass::Merge(1 << power));
        [Pass::Sort(run)].into_iter().chain(merges).fold(pairs, |pairs, pass| self.pass(pairs, pass))
    }

    /// This rank's shard after a `round`, which names the chunks that `axes` cut.
    fn merge_with_partner(&mut self, pairs: NodeId, axes: &[usize], round: &[[usize; 2]]) -> NodeId {
        let (mesh, shape) = (self.mesh, self.nodes[pairs].shape.clone());
        let chunk_of = |rank: usize| {
            let coords = mesh.coords(rank);
            axes.iter().fold(0, |chunk, &axis| chunk * mesh.sizes()[axis] + coords[axis])
        };
        let (own, group) = (chunk_of(self.rank), mesh.group(self.rank, &rising(axes)));
        let partner = round.iter().find(|pair| pair.contains(&own)).map(|[low, high]| low + high - own);
        let member = group.into_iter().position(|rank| Some(chunk_of(rank)) == partner);
        let parcel =
            |member| Parcel { member, offset: 0, count: live_span(&shape, &shape), room: volume(&shape) };
        let parcels = Vec::from_iter(member.map(parcel));
        let pieces = Pieces::Listed { send: parcels.clone(), receive: parcels };
        let exchange = Exchange { pattern: Pattern::AllToAll, axes: rising(axes), pieces };
        let received = self.push(LocalOp::Exchange(exchange), &[pairs], shape.clone(), DType::I64);
        let Some(partner) = partner else {
            let kept = (pairs, Spot { offset: 0.into(), strides: storage(&shape).0 });
            let parts = vec![self.nothing_of(received), kept];
            return self.assemble(parts, shape);
        };
        let dim = shape.len() - 2;
        let both = with_len(&shape, &shape[dim] * 2);
        let both = self.push(LocalOp::Concat { dim }, &[pairs, received], both, DType::I64);
        let (merged, start) = (self.pass(both, Pass::MergeHalves), &shape[dim] * usize::from(partner < own));
        self.view(merged, shape, |mut index| {
            index[dim] = start + &index[dim];
            index
        })
    }

    fn pass(&mut self, pairs: NodeId, pass: Pass) -> NodeId {
        let (call, run) = match pass {
            Pass::Sort(run) => (format!("sort_runs<{TILE}, {run}ll>(from, to)"), run),
            Pass::Merge(run) => (format!("merge_runs(from, to, {run}ll)"), 2 * run),
            Pass::MergeHalves => ("merge_runs(from, to, from.size[N - 2] / 2)".into(), usize::MAX),
        };
        let entry = "template <int N> __device__ void kernel(Shard<const i64, N> from, Shard<i64, N> to)";
        let cuda = format!("{}\n{entry} {{ {call}; }}\n", include_str!("sort.cuh"));
        let kernel =
            ForeignKernel { name: "sort".into(), cuda, cpu: Box::new(move |shards| sort_runs(shards, run)) };
        let shape = self.nodes[pairs].shape.clone();
        let shards = vec![ForeignShard { starts: vec![0.into(); shape.len()], shape, dtype: DType::I64 }];
        self.foreign(
            Foreign { kernel: Arc::new(kernel), operands: shards.clone(), results: shards },
            &[pairs],
        )[0]
    }
}

/// A stable sort takes linear time where it only has to merge.
fn sort_runs(shards: &mut Shards, run: usize) -> Result {
    let mut numbers = shards.operand::<i64>(0)?;
    let len = numbers.shape()[numbers.ndim() - 2].max(1);
    let lines = numbers.as_slice_mut().unwrap_or_default().as_chunks_mut::<2>().0.chunks_mut(len);
    lines.flat_map(|line| line.chunks_mut(run)).for_each(<[_]>::sort);
    shards.set_result(0, &numbers)
}

/// The `shape` of some pairs, with `len` of them in each line.
fn with_len(shape: &[Expr], len: Expr) -> Vec<Expr> {
    [&shape[..shape.len() - 2], &[len, 2.into()]].concat()
}

fn rising(axes: &[usize]) -> Vec<usize> {
    let mut axes = axes.to_vec();
    axes.sort_unstable();
    axes
}
