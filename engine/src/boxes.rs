//! Copies of a box of elements between two strided buffers, as few runs of bytes as possible.

use crate::backend::executor::Rows;

/// Where a box lies in a buffer, in elements.
#[derive(Clone, Copy)]
pub(crate) struct Position<'a> {
    pub offset: usize,
    pub strides: &'a [usize],
}

impl<'a> Position<'a> {
    /// At the start of a buffer.
    pub fn origin(strides: &'a [usize]) -> Self {
        Position { offset: 0, strides }
    }

    /// With its first element at `index`.
    pub fn at(index: &[usize], strides: &'a [usize]) -> Self {
        Position { offset: index.iter().zip(strides).map(|(i, stride)| i * stride).sum(), strides }
    }
}

/// The strides of a row-major buffer without padding.
pub(crate) fn dense_strides(shape: &[usize]) -> Vec<usize> {
    let mut strides = vec![1usize; shape.len()];
    for dim in (1..shape.len()).rev() {
        strides[dim - 1] = strides[dim].saturating_mul(shape[dim]);
    }
    strides
}

/// The runs that move a box of `extents`, with elements of `width` bytes, in row-major order.
pub(crate) fn runs(extents: &[usize], width: usize, from: Position, to: Position) -> Vec<Rows> {
    if extents.contains(&0) {
        return Vec::new();
    }
    // Each loop is a count and the bytes that one step moves on each side, innermost first.
    let mut loops = vec![(width, 1, 1)];
    for dim in (0..extents.len()).rev().filter(|&dim| extents[dim] > 1) {
        let steps = (from.strides[dim] * width, to.strides[dim] * width);
        match loops.last_mut() {
            Some((count, a, b)) if (*count * *a, *count * *b) == steps => *count *= extents[dim],
            _ => loops.push((extents[dim], steps.0, steps.1)),
        }
    }
    let bytes = loops[0].0;
    let (rows, from_pitch, to_pitch) = loops.get(1).copied().unwrap_or((1, bytes, bytes));
    let first =
        Rows { from: (from.offset * width, from_pitch), to: (to.offset * width, to_pitch), bytes, rows };
    loops.iter().skip(2).fold(vec![first], |inner, &(count, a, b)| {
        (0..count).flat_map(|i| inner.iter().map(move |run| moved(run, i * a, i * b))).collect()
    })
}

fn moved(run: &Rows, from: usize, to: usize) -> Rows {
    Rows { from: (run.from.0 + from, run.from.1), to: (run.to.0 + to, run.to.1), ..*run }
}

/// Cuts `run` into parts that each span at most `limit` of its destination.
pub(crate) fn split(run: &Rows, limit: usize) -> Vec<Rows> {
    if run.to.1 <= limit {
        let most = limit / run.to.1;
        let part =
            |row| Rows { rows: most.min(run.rows - row), ..moved(run, row * run.from.1, row * run.to.1) };
        return (0..run.rows).step_by(most).map(part).collect();
    }
    let starts = (0..run.rows).flat_map(|row| (0..run.bytes).step_by(limit).map(move |start| (row, start)));
    let part = |(row, start): (usize, usize)| {
        let first = moved(run, row * run.from.1 + start, row * run.to.1 + start);
        Rows { bytes: limit.min(run.bytes - start), rows: 1, ..first }
    };
    starts.map(part).collect()
}

/// Where the last byte that `run` writes ends.
pub(crate) fn end(run: &Rows) -> usize {
    run.to.0 + (run.rows - 1) * run.to.1 + run.bytes
}

/// Carries out `runs` in host memory.
pub(crate) fn copy(runs: &[Rows], from: &[u8], to: &mut [u8]) {
    for run in runs {
        for row in 0..run.rows {
            let source = &from[run.from.0 + row * run.from.1..][..run.bytes];
            to[run.to.0 + row * run.to.1..][..run.bytes].copy_from_slice(source);
        }
    }
}

/// The elements of `shape` that lie at `strides` in `bytes`, in row-major order without gaps.
pub(crate) fn pack(shape: &[usize], element_bytes: usize, strides: &[usize], bytes: &[u8]) -> Vec<u8> {
    let (mut packed, dense) =
        (vec![0; shape.iter().product::<usize>() * element_bytes], dense_strides(shape));
    copy(
        &runs(shape, element_bytes, Position::origin(strides), Position::origin(&dense)),
        bytes,
        &mut packed,
    );
    packed
}

/// The inverse of [`pack`].
pub(crate) fn unpack(
    shape: &[usize],
    element_bytes: usize,
    strides: &[usize],
    packed: &[u8],
    bytes: &mut [u8],
) {
    let dense = dense_strides(shape);
    copy(&runs(shape, element_bytes, Position::origin(&dense), Position::origin(strides)), packed, bytes);
}

#[cfg(test)]
mod tests {
    use ndarray::{ArrayD, Slice};
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        /// Each dimension is a start, an extent, the source's room after it and the destination's padding.
        #[test]
        fn split_runs_move_the_box(dims in vec((0..2usize, 0..4usize, 0..2usize, 0..2usize), 0..5), limit in 1..40usize) {
            let each = |f: fn(&(usize, usize, usize, usize)) -> usize| dims.iter().map(f).collect::<Vec<_>>();
            let (starts, extents) = (each(|d| d.0), each(|d| d.1));
            let (outer, padded) = (each(|d| d.0 + d.1 + d.2), each(|d| d.1 + d.3));
            let values = (0..outer.iter().product::<usize>()).map(|i| (i % 251 + 1) as u8).collect();
            let source = ArrayD::from_shape_vec(outer.clone(), values).unwrap();
            let mut expected = ArrayD::<u8>::zeros(padded.clone());
            let part = source.slice_each_axis(|d| Slice::from(starts[d.axis.0]..starts[d.axis.0] + extents[d.axis.0]));
            expected.slice_each_axis_mut(|d| Slice::from(..extents[d.axis.0])).assign(&part);

            let (from, to) = (dense_strides(&outer), dense_strides(&padded));
            let whole = runs(&extents, 1, Position::at(&starts, &from), Position::origin(&to));
            let parts: Vec<_> = whole.iter().flat_map(|run| split(run, limit)).collect();
            let mut copied = vec![0; expected.len()];
            copy(&parts, source.as_slice().unwrap(), &mut copied);
            prop_assert_eq!(&copied[..], expected.as_slice().unwrap());
            prop_assert!(parts.iter().all(|part| end(part) - part.to.0 <= limit));
        }
    }
}
