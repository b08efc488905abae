//! Which dimensions of a reshape's input and result hold the same elements.

use std::ops::Range;

use shardstep_sharding::Expr;

/// Runs of dimensions of `from` and of `to` that hold the same elements. Any before the first have size 1.
pub(crate) fn runs(from: &[Expr], to: &[Expr]) -> Vec<[Range<usize>; 2]> {
    let starts = aligned_dims(from, to);
    let ends = starts.iter().copied().skip(1).chain([(from.len(), to.len())]);
    starts.iter().zip(ends).map(|(start, end)| [start.0..end.0, start.1..end.1]).collect()
}

/// Pairs of a dimension of `from` and one of `to`, before which the shapes have equally many elements.
/// A dimension of size 1 pairs only with another such, and no dimension is in two pairs.
fn aligned_dims(from: &[Expr], to: &[Expr]) -> Vec<(usize, usize)> {
    let mut unpaired: Vec<_> = starts(to).enumerate().collect();
    let pair = |(dim, start)| {
        let at = unpaired.iter().position(|(_, other)| *other == start)?;
        Some((dim, unpaired.drain(..=at).next_back()?.0))
    };
    starts(from).enumerate().filter_map(pair).collect()
}

/// For each dimension, the product of those before it, and whether its size is 1.
fn starts(shape: &[Expr]) -> impl Iterator<Item = (Expr, bool)> {
    shape.iter().scan(Expr::from(1), |before, size| {
        let after = &*before * size;
        Some((std::mem::replace(before, after), size.known() == Some(1)))
    })
}
