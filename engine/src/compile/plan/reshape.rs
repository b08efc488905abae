//! Which dimensions of a reshape's input and result hold the same elements.

use shardstep_sharding::Expr;

/// Pairs of a dimension of `from` and one of `to`, before which the shapes have equally many elements.
/// A dimension of size 1 pairs only with another such, and no dimension is in two pairs.
pub(in crate::compile) fn aligned_dims(from: &[Expr], to: &[Expr]) -> Vec<(usize, usize)> {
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
