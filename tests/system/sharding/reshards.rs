//! A tensor arrives intact in any layout from any other, with or without a pending reduction.

use fastrand::Rng;
use shardstep::{
    DType, Device, Job, Size, Tensor,
    ndarray::{ArrayD, Axis},
};

use super::values::{Splits, Values, all_splits};
#[cfg(feature = "mpi")]
use crate::support::under_mpirun;
use crate::support::{Outcome, on};

const MOVES_PER_STEP: usize = 32;
/// Uneven shards, empty ones, even ones, and no elements at all.
const SHAPES: [[usize; 2]; 4] = [[7, 5], [1, 2], [12, 6], [0, 3]];
const LAYERS: usize = 3;

/// A stack of matrices is reduced into a matrix that has its own splits. Where an axis splits the stack's
/// first dimension, that leaves a reduction pending.
struct Move {
    from: Splits,
    to: Splits,
    dtype: DType,
    takes_max: bool,
}

impl Move {
    /// A stack of small whole numbers, some NaN if they are floats, and its reduction.
    fn data(&self, [rows, columns]: [usize; 2], rng: &mut Rng) -> (Values, Values) {
        let number = || match self.dtype.is_float() && rng.u8(..16) == 0 {
            true => f64::NAN,
            false => rng.i8(-80..80).into(),
        };
        let stack = ArrayD::from_shape_simple_fn(vec![LAYERS, rows, columns], number);
        let reduced = match self.takes_max {
            true => stack.fold_axis(Axis(0), f64::MIN, |&a, &b| if a.is_nan() || a > b { a } else { b }),
            false => stack.sum_axis(Axis(0)),
        };
        (Values { dtype: self.dtype, numbers: stack }, Values { dtype: self.dtype, numbers: reduced })
    }
}

/// Runs the moves on each of `shapes`. If there are several, one compiled step serves them all.
fn run(job: &Job, moves: &[Move], shapes: &[[usize; 2]], rng: &mut Rng) -> Outcome {
    let takes_max: Vec<_> = moves.iter().map(|each| each.takes_max).collect();
    let reduce = move |stacks: &Vec<Tensor>, targets: &mut Vec<Tensor>| {
        *targets =
            stacks.iter().zip(&takes_max).map(|(x, &max)| if max { x.max(0) } else { x.sum(0) }).collect();
    };
    // A gather on the host reads one replica of each shard. This lets each rank check its own.
    let axes = job.axes();
    let whole = move |x: &Tensor| axes.iter().fold(*x, |x, (axis, _)| x.replicate(axis));
    let mut step = job.step(reduce).names(["stacks", "targets"]);
    let mut replicate = job.step(move |all: &Vec<Tensor>| all.iter().map(&whole).collect::<Vec<_>>());
    for dim in (0..2).filter(|_| shapes.len() > 1) {
        let size = Size::new(["rows", "columns"][dim], 0..=13);
        step = step.vary("stacks.*", dim + 1, &size).vary("targets.*", dim, &size);
        replicate = replicate.vary("*", dim, &size);
    }
    for &shape in shapes {
        let (mut stacks, mut targets, mut wanted) = (Vec::new(), Vec::new(), Vec::new());
        for each in moves {
            let (stack, want) = each.data(shape, rng);
            stacks.push(stack.place(job, &each.from)?);
            let stale = Values { dtype: each.dtype, numbers: ArrayD::from_elem(&shape[..], 255.0) };
            targets.push(stale.place(job, &each.to)?);
            wanted.push(want);
        }
        step.run(&stacks, &mut targets)?;
        for ((Move { from, to, .. }, got), want) in moves.iter().zip(replicate.run(&targets)?).zip(wanted) {
            let checked = Values::gather(&got)?.check(&want, 0.0);
            checked.map_err(|problem| format!("from {from:?} to {to:?}: {problem}"))?;
        }
    }
    Ok(())
}

/// Checks up to `most` pairs of layouts, on each group of shapes.
fn check(device: Device, mesh: &str, most: usize, groups: &[&[[usize; 2]]]) {
    on(device, mesh, |job| {
        let (mut rng, mut moves) = (Rng::with_seed(1), Vec::new());
        for from in all_splits(3, job) {
            for to in all_splits(2, job) {
                let dtype =
                    [DType::F32, DType::F64, DType::BF16, DType::F16, DType::I32, DType::I64][rng.usize(..6)];
                moves.push(Move { from: from.clone(), to, dtype, takes_max: rng.bool() });
            }
        }
        rng.shuffle(&mut moves);
        moves.truncate(most);
        for shapes in groups {
            moves.chunks(MOVES_PER_STEP).try_for_each(|moves| run(job, moves, shapes, &mut rng))?;
        }
        Ok(())
    });
}

#[test]
fn all_pairs_of_layouts_at_fixed_sizes() {
    let each_alone: Vec<_> = SHAPES.chunks(1).collect();
    check(Device::Cpu, "a=4", usize::MAX, &each_alone);
    check(Device::Cpu, "a=2,b=3", usize::MAX, &each_alone[..2]);
    check(Device::Cpu, "a=2,b=2", usize::MAX, &each_alone[2..]);
}

#[test]
fn all_pairs_of_layouts_at_unbacked_sizes() {
    check(Device::Cpu, "a=3", usize::MAX, &[&SHAPES]);
    check(Device::Cpu, "a=2,b=2", usize::MAX, &[&SHAPES]);
}

#[test]
fn some_pairs_of_layouts_on_three_axes() {
    check(Device::Cpu, "a=2,b=2,c=2", 2 * MOVES_PER_STEP, &[&SHAPES[..1], &SHAPES]);
}

#[test]
#[cfg(feature = "mpi")]
fn some_pairs_of_layouts_under_mpirun() {
    under_mpirun(4, || check(Device::Cpu, "a=2,b=2", 2 * MOVES_PER_STEP, &[&SHAPES]));
}

#[test]
#[ignore = "needs a GPU"]
fn some_pairs_of_layouts_on_gpu_threads() {
    check(Device::Cuda, "a=2,b=2", MOVES_PER_STEP / 2, &[&SHAPES]);
}
