//! Ranges of sizes that share one capture. Libraries take their extents on the host, so a graph runs them
//! at the largest extents in its bucket, and generated kernels ignore what lands in the padding.

use std::ops::RangeInclusive;

use shardstep_sharding::{Expr, Var};

/// The range of each size that a program's library calls depend on. The default holds all sizes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Bucket(Vec<(usize, RangeInclusive<i64>)>);

impl Bucket {
    /// The bucket of `sizes`, in which each of the sizes `ids` runs up to a power of two from above its half.
    pub fn around(sizes: &[i64], ids: &[usize]) -> Bucket {
        let range = |size: i64| match size.unsigned_abs().next_power_of_two() as i64 {
            _ if size == 0 => 0..=0,
            top => top / 2 + 1..=top,
        };
        Bucket(ids.iter().map(|&id| (id, range(sizes[id]))).collect())
    }

    /// The part of this bucket with `sizes`, in which each of the sizes that have these `bounds` is at its bound or below it.
    pub fn parted_at(mut self, sizes: &[i64], bounds: &[(usize, i64)]) -> Bucket {
        for &(id, bound) in bounds {
            let at = self.0.iter().position(|(other, _)| *other == id);
            let whole = at.map_or(0..=bound, |at| self.0.remove(at).1);
            let part = if sizes[id] == bound {
                bound..=bound
            } else {
                *whole.start()..=(bound - 1).min(*whole.end())
            };
            self.0.push((id, part));
        }
        self
    }

    /// The value that `extent` has at all sizes in this bucket, if it has just one.
    pub fn fixed(&self, extent: &Expr) -> Option<Expr> {
        let (least, most) = self.narrowed(extent).range();
        (least == most).then(|| least.into())
    }

    pub fn contains(&self, sizes: &[i64]) -> bool {
        self.0.iter().all(|(id, range)| range.contains(&sizes[*id]))
    }

    /// A value that `extent` does not exceed in this bucket, and that buffers have room for.
    pub fn bound(&self, extent: &Expr) -> usize {
        self.narrowed(extent).bound().min(extent.bound())
    }

    fn narrowed(&self, extent: &Expr) -> Expr {
        let narrow = |var: &Var| {
            let (_, range) = self.0.iter().find(|(id, _)| var.is_size(*id))?;
            Some(Var { min: var.min.max(*range.start()), max: var.max.min(*range.end()), ..*var }.into())
        };
        extent.substitute(&narrow)
    }
}

#[cfg(test)]
mod tests {
    use shardstep_sharding::Role;

    use super::*;

    fn size(id: usize) -> Expr {
        Var { role: Role::Size, id, min: 0, max: 100 }.into()
    }

    #[test]
    fn buckets_are_geometric_and_ignore_other_sizes() {
        let mut buckets: Vec<_> = (0..=100).map(|n| Bucket::around(&[n * 7, n], &[1])).collect();
        assert!((0..).zip(&buckets).all(|(n, bucket)| bucket.contains(&[3, n])));
        buckets.dedup();
        let tops: Vec<_> = buckets.iter().map(|bucket| bucket.bound(&size(1))).collect();
        assert_eq!(tops, [0, 1, 2, 4, 8, 16, 32, 64, 100]);
    }

    #[test]
    fn a_size_at_its_bound_may_have_a_bucket_of_its_own() {
        for (ids, count) in [(&[][..], 2), (&[0], 10)] {
            let mut buckets: Vec<_> =
                (0..=100).map(|n| Bucket::around(&[n], ids).parted_at(&[n], &[(0, 100)])).collect();
            assert!(
                (0..)
                    .zip(&buckets)
                    .all(|(n, bucket)| bucket.contains(&[n]) && bucket.contains(&[100]) == (n == 100))
            );
            assert_eq!([99, 100].map(|n| buckets[n].fixed(&(size(0) * 2))), [None, Some(200.into())]);
            buckets.dedup();
            assert_eq!(buckets.len(), count);
        }
    }

    #[test]
    fn a_bound_covers_extents_that_fall_as_a_size_grows() {
        let last_chunk = size(0) - size(0).div_floor(Expr::from(3)) * 2;
        for extent in [Expr::from(100) - size(0), last_chunk] {
            for n in 0..=100 {
                let bound = Bucket::around(&[n], &[0]).bound(&extent);
                assert!(extent.eval(&|_| n) <= bound as i64 && bound <= extent.bound(), "{extent} at {n}");
            }
        }
    }
}
