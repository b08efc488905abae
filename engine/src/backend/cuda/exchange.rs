//! A program's collectives at the sizes of a bucket.

use shardstep_collectives::Collective as Operation;
use shardstep_sharding::Expr;

use super::bucket::Bucket;
use crate::{backend::wire, dtype::DType, error::Result, ir::program::Collective};

/// A piece up to this size takes no longer than an empty one, so buckets would gain nothing.
const SMALL_BYTES: usize = 64 << 10;

/// The counts of `collective` that are worth a capture for each bucket.
pub(super) fn bucketed_counts(collective: &Collective, dtype: DType) -> Vec<&Expr> {
    let counts = collective.pieces.counts().into_iter();
    counts
        .filter(|(_, most)| most.saturating_mul(dtype.bytes()) > SMALL_BYTES)
        .map(|(count, _)| count)
        .collect()
}

/// What a member of a group runs for all the sizes in `bucket`. Equal pieces are faster than exact ones.
pub(super) fn operation(collective: &Collective, bucket: &Bucket, seat: (usize, usize)) -> Result<Operation> {
    wire::operation(collective, seat, true, &|count| Ok(bucket.bound(count)))
}

#[cfg(test)]
mod tests {
    use shardstep_sharding::{Role, Var};

    use super::*;
    use crate::ir::local::{Pattern, Pieces};

    #[test]
    fn both_ends_of_an_all_to_all_agree_on_each_piece() {
        let [sender, receiver] =
            [Role::Sender, Role::Receiver].map(|role| Expr::from(Var::below(role, 0, 3)));
        let size = Expr::from(Var { role: Role::Size, id: 0, min: 0, max: 50 });
        let count = (receiver - sender).at_least(0) * size;
        let collective = Collective {
            pattern: Pattern::AllToAll,
            axes: vec![0],
            input: 0,
            output: 1,
            pieces: Pieces::Pitched { pitch: 100, count },
            counts: None,
        };
        let counts = |member| match operation(&collective, &Bucket::around(&[5], &[0]), (member, 3)).unwrap()
        {
            Operation::AllToAll { send, receive } => [send, receive].map(|p| [0, 1, 2].map(|i| p[i].count)),
            other => panic!("{other:?}"),
        };
        assert_eq!(
            [0, 1, 2].map(counts),
            [[[0, 8, 16], [0; 3]], [[0, 0, 8], [8, 0, 0]], [[0; 3], [16, 8, 0]]]
        );
    }
}
