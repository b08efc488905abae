//! Merges the dimensions of a [`Matmul`] into those of a batched matmul.

use std::cmp::Reverse;

use super::Matmul;

/// One dimension of a matmul, with its stride in each operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    pub extent: usize,
    pub lhs: usize,
    pub rhs: usize,
    pub out: usize,
}

impl Run {
    /// Stands in for a dimension that a matmul lacks.
    pub const UNIT: Run = Run { extent: 1, lhs: 0, rhs: 0, out: 0 };

    /// Whether one step of `self` goes exactly past the end of `inner` in every operand.
    fn continues(&self, inner: &Run) -> bool {
        let end = |stride: usize| stride.checked_mul(inner.extent);
        [self.lhs, self.rhs, self.out].map(Some) == [inner.lhs, inner.rhs, inner.out].map(end)
    }
}

/// `out[m, n] = lhs[m, k] * rhs[k, n]`, at each position in `batch`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct BatchedGemm {
    /// Outermost first. It also takes the rows and columns that did not merge into `m` and `n`.
    pub batch: Vec<Run>,
    pub m: Run,
    pub n: Run,
    pub k: Run,
}

impl BatchedGemm {
    /// `matmul` with `extents` for its shape; `None` if its summed dimensions do not merge into one.
    pub fn of(matmul: &Matmul, extents: &[usize]) -> Option<BatchedGemm> {
        let Matmul { lhs, rhs, out, summed, .. } = matmul;
        let run = |(d, &extent): (usize, &usize)| Run {
            extent,
            lhs: lhs.strides[d],
            rhs: rhs.strides[d],
            out: out.strides[d],
        };
        let mut kept: Vec<_> = extents.iter().enumerate().map(run).collect();
        let k = match merge(kept.split_off(kept.len() - summed))[..] {
            [] => Run::UNIT,
            [k] => k,
            _ => return None,
        };
        let mut batch = merge(kept);
        let m = take_side(&mut batch, |run| (run.rhs == 0).then_some((run.lhs, k.lhs)));
        let n = take_side(&mut batch, |run| (run.lhs == 0).then_some((run.rhs, k.rhs)));
        Some(BatchedGemm { batch, m, n, k })
    }
}

/// Drops runs of extent 1, and joins those that are contiguous in all operands.
fn merge(mut runs: Vec<Run>) -> Vec<Run> {
    runs.retain(|run| run.extent != 1);
    runs.sort_by_key(|run| Reverse((run.out, run.lhs, run.rhs)));
    runs.dedup_by(|inner, outer| {
        let joins = outer.continues(inner);
        if joins {
            *outer = Run { extent: outer.extent * inner.extent, ..*inner };
        }
        joins
    });
    runs
}

/// Removes the best run that only one input has. For those, `strides` gives that input's stride along the
/// run and along `k`. Libraries need a contiguous direction in each matrix; after that, longer is better.
fn take_side(runs: &mut Vec<Run>, strides: impl Fn(&Run) -> Option<(usize, usize)>) -> Run {
    let merit =
        |run: &Run| strides(run).map(|(own, summed)| (run.out == 1, own == 1 || summed == 1, run.extent));
    let best = runs.iter().enumerate().filter_map(|(i, run)| Some((merit(run)?, i))).max();
    best.map_or(Run::UNIT, |(_, i)| runs.remove(i))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::ir::program::Strided;

    /// Each dimension is `[extent, lhs stride, rhs stride, out stride]`.
    fn matmul(dims: &[[usize; 4]], summed: usize) -> Option<BatchedGemm> {
        let column = |i: usize| dims.iter().map(|dim| dim[i]).collect::<Vec<_>>();
        let [lhs, rhs, out] = [1, 2, 3].map(|i| Strided { buffer: i, offset: 0.into(), strides: column(i) });
        let shape = column(0).into_iter().map(Into::into).collect();
        BatchedGemm::of(&Matmul::new(shape, summed, [lhs, rhs, out]), &column(0))
    }

    fn run([extent, lhs, rhs, out]: [usize; 4]) -> Run {
        Run { extent, lhs, rhs, out }
    }

    /// The offsets in the three operands of every multiplication, sorted.
    fn offsets(runs: impl Iterator<Item = Run>) -> Vec<[usize; 3]> {
        let step = |points: Vec<[usize; 3]>, run: Run| {
            let along = |[l, r, o]: [usize; 3]| {
                (0..run.extent).map(move |i| [l + i * run.lhs, r + i * run.rhs, o + i * run.out])
            };
            points.into_iter().flat_map(along).collect()
        };
        let mut points = runs.fold(vec![[0; 3]], step);
        points.sort_unstable();
        points
    }

    #[test]
    fn a_projection_onto_heads_is_one_matmul() {
        // [2, 5, 8] by [3, 4, 8], with a dimension of extent 1 between the heads and their width.
        let dims = [[2, 40, 0, 60], [5, 8, 0, 12], [3, 0, 32, 4], [1, 7, 7, 7], [4, 0, 8, 1], [8, 1, 1, 0]];
        let (m, n, k) = (run([10, 8, 0, 12]), run([12, 0, 8, 1]), run([8, 1, 1, 0]));
        assert_eq!(matmul(&dims, 1), Some(BatchedGemm { batch: vec![], m, n, k }));
    }

    #[test]
    fn padded_rows_become_a_batch_that_repeats_the_weights() {
        let dims = [[2, 40, 0, 60], [3, 8, 0, 12], [12, 0, 8, 1], [8, 1, 1, 0]];
        let [batch, m, n, k] = dims.map(run);
        assert_eq!(matmul(&dims, 1), Some(BatchedGemm { batch: vec![batch], m, n, k }));
    }

    #[test]
    fn summed_dimensions_must_be_contiguous() {
        assert_eq!(matmul(&[[4, 1, 1, 0], [3, 4, 4, 0]], 2).map(|p| p.k), Some(run([12, 1, 1, 0])));
        assert_eq!(matmul(&[[3, 4, 5, 0], [4, 1, 1, 0]], 2), None);
    }

    #[test]
    fn missing_dimensions_have_extent_one() {
        let [m, n, k] = [Run::UNIT; 3];
        assert_eq!(matmul(&[], 0), Some(BatchedGemm { batch: vec![], m, n, k }));
    }

    proptest! {
        #[test]
        fn merging_keeps_every_multiplication(
            mut dims in prop::collection::vec([0..4usize, 0..4usize, 0..4usize, 0..4usize], 2..6),
            summed in 0..3usize,
        ) {
            dims.iter_mut().rev().take(summed).for_each(|dim| dim[3] = 0);
            if let Some(BatchedGemm { batch, m, n, k }) = matmul(&dims, summed) {
                prop_assert_eq!((m.rhs, n.lhs, k.out), (0, 0, 0));
                prop_assert_eq!(offsets(batch.into_iter().chain([m, n, k])), offsets(dims.into_iter().map(run)));
            }
        }
    }
}
