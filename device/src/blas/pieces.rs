//! Cutting a product into pieces for which cuBLASLt has fast kernels.

use super::{Gemm, Matrix, Stored};

/// The bytes of a vector load.
const PACK: usize = 16;
/// A shorter extent is not worth a second launch.
const LEAST_CUT: usize = 1024;

impl Gemm {
    /// Products that together are this one, in order, each with the byte offsets of its matrices. cuBLASLt's fast
    /// kernels need lines of whole packs, so a long extent that only ends unaligned is cut into those and a rest.
    pub fn pieces(self) -> Vec<(Gemm, [usize; 3])> {
        let (size, whole) = (self.element.describe().1, vec![(self, [0; 3])]);
        let Some((stored, _)) = self.stored().filter(|_| size == 2 && !self.has_bias) else { return whole };
        let is_aligned = |one: &Stored| {
            (one.matrix.alignment | ((one.pitch | one.matrix.batch_stride) * one.element.describe().1))
                .is_multiple_of(PACK)
        };
        let Gemm { m, n, k, lhs, rhs, out, .. } = self;
        let steps = [
            [lhs.row_stride, 0, out.row_stride],
            [0, rhs.column_stride, out.column_stride],
            [lhs.column_stride, rhs.row_stride, 0],
        ];
        let is_ragged = |&dim: &usize| {
            [m, n, k][dim] >= LEAST_CUT && [m, n, k][dim] * size % PACK != 0 && steps[dim].contains(&1)
        };
        let Some(dim) = (0..3).find(is_ragged).filter(|_| stored.iter().all(is_aligned)) else {
            return whole;
        };
        let (extent, is_summed) = ([m, n, k][dim], dim == 2);
        let sizes = [size, size, self.out_element.describe().1];
        let cut = extent - extent % (PACK / size);
        // The rest of a sum goes first, so that only its small share is rounded twice.
        let parts = [(cut..extent, self.adds), (0..cut, self.adds || is_summed)].into_iter();
        let pieces = parts.flat_map(|(range, adds)| {
            let start = |at: usize| steps[dim][at] * range.start * sizes[at];
            let (mut extents, starts) = ([m, n, k], [0, 1, 2].map(start));
            extents[dim] = range.len();
            let moved = |matrix: Matrix, start: usize| Matrix {
                alignment: 1 << (matrix.alignment | start).trailing_zeros(),
                ..matrix
            };
            let ([m, n, k], [lhs, rhs, out]) =
                (extents, [0, 1, 2].map(|at| moved([lhs, rhs, out][at], starts[at])));
            let pieces = Gemm { m, n, k, lhs, rhs, out, adds, ..self }.pieces().into_iter();
            pieces.map(move |(piece, offsets)| (piece, [0, 1, 2].map(|at| offsets[at] + starts[at])))
        });
        pieces.collect()
    }
}
