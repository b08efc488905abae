//! Matmuls (GEMM) of two matrices that are first copied into the order in which vector instructions read them.
//!
//! Each sum takes its terms one by one in order, so its bits do not depend on what is computed beside it.
//! Unlike a BLAS, this widens half floats as it packs, and fetches the caller's next operands as it multiplies.

use std::array;

use super::{
    ahead::Ahead,
    element::{CpuElement, Lane},
    lines::{LINE, Lines},
    simd::{
        prefetch, prefetch_far,
        vector::{Arithmetic, WIDTH},
    },
};
use crate::error::{Error, Result};

/// The rows of the second operand that are best multiplied at once.
pub(super) const STRIP: usize = 3 * WIDTH;

/// The depths of a panel that are multiplied for each line that is fetched from afar.
const STEPS: usize = 8;

/// How far ahead a panel is asked for.
const LEAD: usize = 8 * LINE;

/// A matrix with at least one element, all of which lie in `elements`.
#[derive(Clone, Copy)]
pub(super) struct StridedSlice<'a, E> {
    elements: &'a [E],
    rows: (usize, usize),
    depth: (usize, usize),
}

impl<'a, E: CpuElement> StridedSlice<'a, E> {
    /// `rows` and `depth` are each a count and a stride.
    pub fn new(elements: &'a [E], rows: (usize, usize), depth: (usize, usize)) -> Result<Self> {
        let reach = |(count, stride): (usize, usize)| count.checked_sub(1)?.checked_mul(stride);
        match reach(rows).zip(reach(depth)).and_then(|(a, b)| a.checked_add(b)) {
            Some(last) if last < elements.len() => Ok(StridedSlice { elements, rows, depth }),
            _ => Err(Error::internal("an operand of a matmul is outside its buffer")),
        }
    }

    /// `WIDTH` elements in a row in memory, from the one at `row` and `depth`.
    #[inline(always)]
    fn run(&self, row: usize, depth: usize) -> [E::Lane; WIDTH] {
        let run = &self.elements[row * self.rows.1 + depth * self.depth.1..][..WIDTH];
        let mut lanes = [E::Lane::default(); WIDTH];
        for i in 0..WIDTH {
            lanes[i] = run[i].widen();
        }
        lanes
    }
}

/// A matrix as panels of `WIDTH` rows, each of which has a vector for each depth. Rows past the last are 0.
#[derive(Clone, Copy)]
pub(super) struct Panels<'a, L> {
    vectors: &'a [[L; WIDTH]],
    rows: usize,
    depth: usize,
}

impl<'a, L> Panels<'a, L> {
    #[inline(always)]
    fn panel(&self, index: usize) -> &'a [[L; WIDTH]] {
        &self.vectors[index * self.depth..][..self.depth]
    }
}

#[inline(always)]
pub(super) fn pack<'a, E: CpuElement>(
    simd: impl Arithmetic<E::Lane>,
    source: StridedSlice<E>,
    room: &'a mut Lines,
) -> Panels<'a, E::Lane> {
    let (rows, depth) = (source.rows.0, source.depth.0);
    let (panels, whole) = (rows.div_ceil(WIDTH), rows / WIDTH);
    let len = panels * depth * WIDTH;
    let vectors = room.reserve::<E::Lane>(len).values_mut(len).as_chunks_mut().0;
    let done = if source.rows.1 == 1 {
        for at in 0..depth {
            for panel in 0..whole {
                vectors[panel * depth + at] = source.run(panel * WIDTH, at);
            }
        }
        depth
    } else if source.depth.1 == 1 {
        for (panel, vectors) in vectors.chunks_mut(depth).take(whole).enumerate() {
            for (at, square) in vectors.as_chunks_mut().0.iter_mut().enumerate() {
                pack_square(simd, &source, [panel * WIDTH, at * WIDTH], square);
            }
        }
        depth / WIDTH * WIDTH
    } else {
        0
    };
    for (panel, vectors) in vectors.chunks_mut(depth).enumerate() {
        for (at, vector) in vectors.iter_mut().enumerate().skip(if panel < whole { done } else { 0 }) {
            *vector = [E::Lane::default(); WIDTH];
            for (lane, row) in vector.iter_mut().zip(panel * WIDTH..rows) {
                *lane = source.elements[row * source.rows.1 + at * source.depth.1].widen();
            }
        }
    }
    Panels { vectors, rows, depth }
}

/// Transposes the square of contiguous rows that starts at `row` and `depth`.
#[inline(always)]
fn pack_square<E: CpuElement, A: Arithmetic<E::Lane>>(
    simd: A,
    source: &StridedSlice<E>,
    [row, depth]: [usize; 2],
    square: &mut [[E::Lane; WIDTH]; WIDTH],
) {
    let mut vectors = [simd.splat(Default::default()); WIDTH];
    for (i, vector) in vectors.iter_mut().enumerate() {
        *vector = simd.load(&source.run(row + i, depth));
    }
    // Each round rotates the bits of an element's position by one.
    for _ in 0..WIDTH.ilog2() {
        let before = vectors;
        for i in 0..WIDTH / 2 {
            [vectors[2 * i], vectors[2 * i + 1]] = simd.interleave(before[i], before[i + WIDTH / 2]);
        }
    }
    for i in 0..WIDTH {
        square[i] = simd.store(vectors[i]);
    }
}

/// `a` times the transpose of `b`, which are equally deep.
pub(super) struct PanelMatmul<'a, L> {
    pub a: Panels<'a, L>,
    pub b: Panels<'a, L>,
    /// A row for each row of `a`.
    pub sums: &'a mut [L],
    /// Whether the product is added to the sums. Otherwise it replaces them.
    pub adds: bool,
    pub ahead: &'a mut Ahead,
}

impl<L: Lane> PanelMatmul<'_, L> {
    /// Works in blocks of as many sums as stay in registers.
    #[inline(always)]
    pub fn run<A: Arithmetic<L>>(mut self, simd: A) {
        let (mut column, columns) = (0, self.b.rows.div_ceil(WIDTH));
        while column < columns {
            let count = if A::REGISTERS >= 32 { (columns - column).min(STRIP / WIDTH) } else { 1 };
            for panel in 0..self.a.rows.div_ceil(WIDTH) {
                macro_rules! blocks {
                    ($columns:literal: $($first:literal + $rows:literal),*) => {{
                        $(self.block::<A, $first, $rows, $columns>(simd, panel, column);)*
                    }};
                }
                match count {
                    _ if A::REGISTERS < 32 => blocks!(1: 0 + 6, 6 + 5, 11 + 5),
                    1 => blocks!(1: 0 + 8, 8 + 8),
                    2 => blocks!(2: 0 + 8, 8 + 8),
                    _ => blocks!(3: 0 + 8, 8 + 8),
                }
            }
            column += count;
        }
    }

    /// Multiplies `ROWS` rows of a panel of `a`, from its row `FIRST`, by `COLUMNS` panels of `b`.
    #[inline(always)]
    fn block<A: Arithmetic<L>, const FIRST: usize, const ROWS: usize, const COLUMNS: usize>(
        &mut self,
        simd: A,
        panel: usize,
        column: usize,
    ) {
        let first_row = panel * WIDTH + FIRST;
        if first_row >= self.a.rows {
            return;
        }
        let (width, first) = (self.b.rows, column * WIDTH);
        let sums = &mut self.sums[first_row * width..];
        for i in 0..ROWS {
            for j in 0..COLUMNS {
                prefetch(sums.as_ptr().wrapping_add(i * width + first + j * WIDTH).addr());
            }
        }
        let (a, a_rest) = self.a.panel(panel).as_chunks::<STEPS>();
        let b: [_; COLUMNS] = array::from_fn(|j| self.b.panel(column + j).as_chunks::<STEPS>());
        let mut totals = [[simd.splat(L::default()); COLUMNS]; ROWS];
        let (whole, lines) = (b.map(|b| &b.0[..a.len()]), self.ahead.take(a.len() * COLUMNS));
        for (at, a) in a.iter().enumerate() {
            for j in 0..COLUMNS {
                lines.get(at * COLUMNS + j).into_iter().copied().for_each(prefetch_far);
            }
            for i in 0..STEPS {
                add_depth(simd, &a[i][FIRST..], array::from_fn(|j| &whole[j][at][i]), &mut totals);
            }
        }
        for (at, a) in a_rest.iter().enumerate() {
            add_depth(simd, &a[FIRST..], array::from_fn(|j| &b[j].1[at]), &mut totals);
        }

        if sums.len() >= ROWS * width && first + COLUMNS * WIDTH <= width {
            for i in 0..ROWS {
                let sums = sums[i * width + first..][..COLUMNS * WIDTH].as_chunks_mut().0;
                for j in 0..COLUMNS {
                    let total =
                        if self.adds { simd.add(simd.load(&sums[j]), totals[i][j]) } else { totals[i][j] };
                    sums[j] = simd.store(total);
                }
            }
        } else {
            let mut lanes = [[[L::default(); WIDTH]; COLUMNS]; ROWS];
            for i in 0..ROWS {
                for j in 0..COLUMNS {
                    lanes[i][j] = simd.store(totals[i][j]);
                }
            }
            for (sums, totals) in sums.chunks_mut(width).zip(&lanes) {
                for (sum, &total) in sums[first..].iter_mut().zip(totals.as_flattened()) {
                    *sum = if self.adds { sum.plus(total) } else { total };
                }
            }
        }
    }
}

/// Adds the products at one depth.
#[inline(always)]
fn add_depth<L: Lane, A: Arithmetic<L>, const ROWS: usize, const COLUMNS: usize>(
    simd: A,
    a: &[L],
    b: [&[L; WIDTH]; COLUMNS],
    totals: &mut [[A::Vector; COLUMNS]; ROWS],
) {
    let mut factors = totals[0];
    for j in 0..COLUMNS {
        if A::PREFETCHES {
            prefetch(b[j].as_ptr().addr().wrapping_add(LEAD));
        }
        factors[j] = simd.load(b[j]);
    }
    for i in 0..ROWS {
        let a = simd.splat(a[i]);
        for j in 0..COLUMNS {
            totals[i][j] = simd.mul_add(a, factors[j], totals[i][j]);
        }
    }
}
