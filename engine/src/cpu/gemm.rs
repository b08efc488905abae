//! A safe face on the `gemm` crate.

use super::{
    element::{Element, Lane},
    product::Matrix,
};
use crate::{Error, Result};

/// A matrix of lanes. It has at least one element, and all of them lie in `lanes`.
#[derive(Clone, Copy)]
pub(super) struct Panel<'a, L> {
    lanes: &'a [L],
    rows: (usize, usize),
    depth: (usize, usize),
}

impl<'a, L: Lane> Panel<'a, L> {
    /// `matrix` where it lies, or widened into `copy` if its elements are narrower than lanes.
    pub fn of<E: Element<Lane = L>>(matrix: Matrix<'a, E>, copy: &'a mut Vec<L>) -> Result<Self> {
        let (rows, depth) = (matrix.rows.0, matrix.depth.0);
        let (lanes, strides) = if size_of::<E>() == size_of::<L>() {
            let lanes = bytemuck::cast_slice(matrix.elements.slice(matrix.grid().bounds())?);
            (lanes, [matrix.rows.1 as usize, matrix.depth.1 as usize])
        } else if matrix.rows.1 == 1 {
            (matrix.transposed().widen(copy)?, [1, rows])
        } else {
            (matrix.widen(copy)?, [depth, 1])
        };
        Self::new(lanes, (rows, strides[0]), (depth, strides[1]))
    }

    /// `rows` and `depth` are each a count and a stride.
    pub fn new(lanes: &'a [L], rows: (usize, usize), depth: (usize, usize)) -> Result<Self> {
        let reach = |(count, stride): (usize, usize)| count.checked_sub(1)?.checked_mul(stride);
        match reach(rows).zip(reach(depth)).and_then(|(a, b)| a.checked_add(b)) {
            Some(last) if last < lanes.len() => Ok(Panel { lanes, rows, depth }),
            _ => Err(Error::internal("an operand of a product is outside its buffer")),
        }
    }
}

/// Adds `a` times the transpose of `b` to the row-major `sums`, on this thread. The lanes are floats.
pub(super) fn add_product<L: Lane>(sums: &mut [L], a: Panel<L>, b: Panel<L>) -> Result {
    let (m, n, k) = (a.rows.0, b.rows.0, a.depth.0);
    if m.checked_mul(n) != Some(sums.len()) || b.depth.0 != k {
        return Err(Error::internal("the operands of a product do not match"));
    }
    let [a_row, a_depth, b_row, b_depth] = [a.rows, a.depth, b.rows, b.depth].map(|dim| dim.1 as isize);
    let (out, a, b) = (sums.as_mut_ptr(), a.lanes.as_ptr(), b.lanes.as_ptr());
    // SAFETY: each panel lies in its slice, and `sums` has just `m * n` elements, which nothing else borrows.
    #[rustfmt::skip]
    unsafe {
        gemm::gemm(
            m, n, k,
            out, 1, n as isize, true,
            a, a_depth, a_row,
            b, b_row, b_depth,
            L::ONE, L::ONE,
            false, false, false,
            gemm::Parallelism::None,
        );
    };
    Ok(())
}
