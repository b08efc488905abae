//! Arrays in any placement, with pending reductions split unevenly and with mixed signs.

use fastrand::Rng;
use shardstep::{
    Array, DType, Job, Placement, Reduce,
    ndarray::{ArrayD, Slice},
};

use super::values::Values;
use crate::support::Outcome;

/// How a tensor lies along one mesh axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum On {
    Replicate,
    Shard(usize),
    Pending(Reduce),
}

/// The placement with one of `along` for each mesh axis, in which earlier axes cut first.
pub fn placement(job: &Job, along: &[On]) -> Placement {
    job.axes().iter().zip(along).fold(Placement::new(), |placement, ((axis, _), on)| match *on {
        On::Replicate => placement,
        On::Shard(dim) => placement.shard(dim, axis),
        On::Pending(reduce) => placement.pending(reduce, axis),
    })
}

/// Quarters from -4 to 4 other than 0, whose sums are exact.
pub fn random(shape: &[usize], dtype: DType, rng: &mut Rng) -> Values {
    let number = || f64::from(rng.i8(1..=16)) / if rng.bool() { 4.0 } else { -4.0 };
    Values { dtype, numbers: ArrayD::from_shape_simple_fn(shape, number) }
}

/// Whole numbers from 0 to below `end`.
pub fn indices(shape: &[usize], end: usize, rng: &mut Rng) -> Values {
    Values { dtype: DType::I64, numbers: ArrayD::from_shape_simple_fn(shape, || rng.usize(..end) as f64) }
}

/// Part `own` of `count` that reduce to `value`.
fn part(value: f64, reduce: Reduce, (own, count): (usize, usize), rng: &mut Rng) -> f64 {
    let (mut parts, keeper) =
        (Vec::from_iter((0..count).map(|_| f64::from(rng.i8(-6..=6)))), rng.usize(..count));
    parts[keeper] = 0.0;
    match reduce {
        Reduce::Sum if own == keeper => value - parts.iter().sum::<f64>(),
        Reduce::Sum => parts[own],
        Reduce::Max => value - parts[own].abs(),
        _ => value + parts[own].abs(),
    }
}

impl Values {
    /// An array with these values. All ranks must draw the same numbers.
    pub fn spread(&self, job: &Job, along: &[On], rng: &mut Rng) -> Outcome<Array> {
        let (mut ranges, mut share) =
            (Vec::from_iter(self.numbers.shape().iter().map(|&len| 0..len)), (0, 1));
        let (mut stride, mut numbers) = (job.ranks(), self.numbers.clone());
        for ((_, ranks), on) in job.axes().into_iter().zip(along) {
            stride /= ranks;
            let coordinate = job.rank() / stride % ranks;
            match *on {
                On::Replicate => {}
                On::Pending(_) => share = (share.0 * ranks + coordinate, share.1 * ranks),
                On::Shard(dim) => {
                    let (range, chunk) = (ranges[dim].clone(), ranges[dim].len().div_ceil(ranks));
                    let edge = |coordinate: usize| (range.start + coordinate * chunk).min(range.end);
                    ranges[dim] = edge(coordinate)..edge(coordinate + 1);
                }
            }
        }
        if let Some(&On::Pending(reduce)) = along.iter().find(|on| matches!(on, On::Pending(_))) {
            numbers.mapv_inplace(|value| part(value, reduce, share, rng));
        }
        let shard = numbers.slice_each_axis(|dim| Slice::from(ranges[dim.axis.index()].clone()));
        let (shape, placement) = (numbers.shape(), placement(job, along));
        Ok(match self.dtype {
            DType::I64 => job.array_from_shard(&shard.mapv(|x| x as i64), shape, placement)?,
            DType::BF16 => job.array_from_shard(&shard.mapv(shardstep::bf16::from_f64), shape, placement)?,
            DType::F32 => job.array_from_shard(&shard.mapv(|x| x as f32), shape, placement)?,
            _ => job.array_from_shard(&shard, shape, placement)?,
        })
    }
}
