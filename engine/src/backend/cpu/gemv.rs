//! GEMV: a matrix times a few vectors, which reads the matrix from memory once and in its own type.
//!
//! The bits of a row's result do not depend on which other rows or vectors are computed with it.

use std::{array, ops::Range};

use half::{bf16, f16};
use smallvec::SmallVec;

use super::{
    element::{CpuElement, Lane},
    grid::{Grid, GridAxis},
    lines::{LINE, Lines},
    memory::Elements,
    packed::{self, PanelMatmul, Panels, StridedSlice},
    simd::{
        portable::Portable,
        prefetch,
        vector::{Simd, WIDTH},
        with_simd,
    },
};
use crate::error::Result;

/// A matrix in a buffer. It has at least one element.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a, E> {
    pub elements: Elements<'a, E>,
    pub start: i64,
    /// The dimension that is kept.
    pub rows: GridAxis,
    /// The dimension that is summed.
    pub depth: GridAxis,
}

impl<'a, E: CpuElement> Matrix<'a, E> {
    pub fn part(self, rows: &Range<usize>, depth: &Range<usize>) -> Self {
        let start = self.address(rows.start, depth.start);
        Matrix { start, rows: (rows.len(), self.rows.1), depth: (depth.len(), self.depth.1), ..self }
    }

    pub fn transposed(self) -> Self {
        Matrix { rows: self.depth, depth: self.rows, ..self }
    }

    /// The matrix or its transpose, whichever has contiguous rows.
    pub fn by_runs(self) -> Self {
        if self.rows.1 == 1 { self.transposed() } else { self }
    }

    pub fn grid(&self) -> Grid {
        Grid::new(self.start, [self.rows, self.depth])
    }

    pub fn source(&self) -> Result<StridedSlice<'a, E>> {
        let [rows, depth] = [self.rows, self.depth].map(|(count, stride)| (count, stride as usize));
        StridedSlice::new(self.elements.slice(self.grid().bounds())?, rows, depth)
    }

    /// The elements as lanes, row by row, in `room`.
    pub fn widen<'b>(&self, room: &'b mut Vec<E::Lane>) -> Result<&'b [E::Lane]> {
        let grid = self.grid();
        room.resize(grid.len(), Default::default());
        self.elements.load(&grid, room)?;
        Ok(room)
    }

    #[inline(always)]
    fn address(&self, row: usize, depth: usize) -> i64 {
        let along = |(_, stride): GridAxis, index: usize| stride.wrapping_mul(index as i64);
        self.start.wrapping_add(along(self.rows, row)).wrapping_add(along(self.depth, depth))
    }

    /// `len` elements in a row in memory, from the one at `row` and `depth`.
    #[inline(always)]
    fn run(&self, row: usize, depth: usize, len: usize) -> Result<&'a [E]> {
        let first = self.address(row, depth);
        self.elements.slice((first, first.saturating_add(len as i64 - 1)))
    }
}

/// A vector, and the sums, one per row, to which its product with the matrix is added.
pub(super) struct Column<'a, L> {
    pub vector: &'a [L],
    pub sums: &'a mut [L],
}

/// How far ahead a row is asked for.
const LEAD: usize = 16 * LINE;

/// Up to this many vectors, reading the matrix as it lies beats repacking it.
pub(super) const FEW_VECTORS: usize = 8;

/// Adds the product of each of `vectors` with `matrix` to its row of `sums`.
pub(super) fn gemv<E: Multiply>(sums: &mut [E::Lane], vectors: &[E::Lane], matrix: Matrix<E>) -> Result {
    let pairs = vectors.chunks(matrix.depth.0).zip(sums.chunks_mut(matrix.rows.0));
    E::multiply(
        matrix,
        &mut pairs.map(|(vector, sums)| Column { vector, sums }).collect::<SmallVec<[_; FEW_VECTORS]>>(),
    )
}

/// An element type of matrices.
pub(super) trait Multiply: CpuElement {
    fn pack<'a>(source: StridedSlice<Self>, room: &'a mut Lines) -> Panels<'a, Self::Lane> {
        packed::pack(Portable, source, room)
    }

    fn multiply_panels(product: PanelMatmul<Self::Lane>) {
        multiply_portably(product);
    }

    fn multiply(matrix: Matrix<Self>, columns: &mut [Column<Self::Lane>]) -> Result {
        for Column { vector, sums } in columns {
            for (row, sum) in sums.iter_mut().enumerate() {
                for (depth, &factor) in vector.iter().enumerate() {
                    *sum = sum.plus(matrix.elements.get(matrix.address(row, depth))?.times(factor));
                }
            }
        }
        Ok(())
    }
}

fn multiply_portably<L: Lane>(product: PanelMatmul<L>) {
    with_simd!(_ => product.run(Portable));
}

fn multiply_floats(product: PanelMatmul<f32>) {
    with_simd!(simd => product.run(simd));
}

impl Multiply for u8 {}
impl Multiply for i32 {}
impl Multiply for i64 {}
impl Multiply for f64 {}

/// An element type that vector instructions widen to `f32`.
pub(super) trait Packed: CpuElement<Lane = f32> {
    fn load<S: Simd>(simd: S, values: &[Self; WIDTH]) -> S::Vector;
}

macro_rules! packed {
    ($($type:ty: $load:ident),*) => {$(
        impl Packed for $type {
            #[inline(always)]
            fn load<S: Simd>(simd: S, values: &[Self; WIDTH]) -> S::Vector {
                simd.$load(values)
            }
        }

        impl Multiply for $type {
            fn pack<'a>(source: StridedSlice<Self>, room: &'a mut Lines) -> Panels<'a, f32> {
                with_simd!(simd => packed::pack(simd, source, room))
            }

            fn multiply_panels(product: PanelMatmul<f32>) {
                multiply_floats(product);
            }

            fn multiply(matrix: Matrix<Self>, columns: &mut [Column<f32>]) -> Result {
                with_simd!(simd => multiply_packed(simd, matrix, columns))
            }
        }
    )*};
}

packed!(f32: load, bf16: load_bf16, f16: load_f16);

/// Works in blocks that stay in the cache while each vector passes over them.
#[inline(always)]
pub(super) fn multiply_packed<S: Simd, E: Packed>(
    simd: S,
    matrix: Matrix<E>,
    columns: &mut [Column<f32>],
) -> Result {
    let (rows, depth) = (matrix.rows.0, matrix.depth.0);
    if matrix.depth.1 == 1 {
        // One run alone does not keep the memory busy, so several parts of the matrix are read side by side.
        let parts = if S::REGISTERS >= 32 { 8 } else { 4 };
        for row in 0..rows / parts {
            match parts {
                8 => along_depth::<S, E, 8>(simd, matrix, (row, rows / parts), columns)?,
                _ => along_depth::<S, E, 4>(simd, matrix, (row, rows / parts), columns)?,
            }
        }
        for row in rows / parts * parts..rows {
            along_depth::<S, E, 1>(simd, matrix, (row, 0), columns)?;
        }
    } else {
        for first in (0..depth / 8).map(|block| block * 8) {
            along_rows::<S, E, 8>(simd, matrix, first, columns)?;
        }
        for first in depth / 8 * 8..depth {
            along_rows::<S, E, 1>(simd, matrix, first, columns)?;
        }
    }
    Ok(())
}

/// Adds the products of `N` contiguous rows, which are `apart` from `first` on.
#[inline(always)]
fn along_depth<S: Simd, E: Packed, const N: usize>(
    simd: S,
    matrix: Matrix<E>,
    (first, apart): (usize, usize),
    columns: &mut [Column<f32>],
) -> Result {
    let mut rows: [&[E]; N] = [&[]; N];
    for (i, row) in rows.iter_mut().enumerate() {
        *row = matrix.run(first + i * apart, 0, matrix.depth.0)?;
    }

    for column in columns {
        let (chunks, rest) = column.vector.as_chunks::<WIDTH>();
        let whole: [_; N] = array::from_fn(|i| &rows[i].as_chunks().0[..chunks.len()]);
        let mut totals = [simd.splat(0.0); N];
        for (c, chunk) in chunks.iter().enumerate() {
            let factor = simd.load(chunk);
            for i in 0..N {
                let elements = &whole[i][c];
                if S::PREFETCHES {
                    prefetch(elements.as_ptr().addr().wrapping_add(LEAD));
                }
                totals[i] = simd.mul_add(E::load(simd, elements), factor, totals[i]);
            }
        }
        for i in 0..N {
            let mut total = simd.sum(totals[i]);
            for (element, &factor) in rows[i].as_chunks::<WIDTH>().1.iter().zip(rest) {
                total = simd.mul_add_lane(element.widen(), factor, total);
            }
            column.sums[first + i * apart] += total;
        }
    }
    Ok(())
}

/// Adds, for every row, the products at `N` depths from `first`. Contiguous rows share vector instructions.
#[inline(always)]
fn along_rows<S: Simd, E: Packed, const N: usize>(
    simd: S,
    matrix: Matrix<E>,
    first: usize,
    columns: &mut [Column<f32>],
) -> Result {
    let packed = if matrix.rows.1 == 1 { matrix.rows.0 / WIDTH * WIDTH } else { 0 };
    let mut lines: [&[[E; WIDTH]]; N] = [&[]; N];
    if packed > 0 {
        for (i, line) in lines.iter_mut().enumerate() {
            *line = matrix.run(0, first + i, packed)?.as_chunks().0;
        }
    }
    for column in columns {
        let factors: [f32; N] = array::from_fn(|i| column.vector[first + i]);
        let (chunks, rest) = column.sums.split_at_mut(packed);
        for (c, sums) in chunks.as_chunks_mut().0.iter_mut().enumerate() {
            let mut total = simd.load(&[0.0; WIDTH]);
            for i in 0..N {
                total = simd.mul_add(E::load(simd, &lines[i][c]), simd.load(&[factors[i]; WIDTH]), total);
            }
            *sums = simd.store(simd.add(simd.load(sums), total));
        }
        for (row, sum) in (packed..).zip(rest) {
            let mut total = 0.0;
            for (depth, factor) in (first..).zip(factors) {
                total = simd.mul_add_lane(matrix.elements.get(matrix.address(row, depth))?, factor, total);
            }
            *sum += total;
        }
    }
    Ok(())
}
