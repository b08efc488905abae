//! A program's collectives, as the GPU's communicators take them.

use shardstep_collectives::{Collective as Operation, Piece};
use shardstep_sharding::{Expr, Role};

use super::bucket::Bucket;
use crate::{
    DType,
    compile::{local::Pattern, program::Collective},
    wire::reduction,
};

/// A piece up to this size takes no longer than an empty one, so buckets would gain nothing.
const SMALL_BYTES: usize = 64 << 10;

/// The count of `collective`, if it is worth a capture for each bucket.
pub(super) fn bucketed_count(collective: &Collective, dtype: DType) -> Option<&Expr> {
    (collective.pitch.saturating_mul(dtype.bytes()) > SMALL_BYTES).then_some(&collective.count)
}

/// What `member` of a group of `members` runs for all the sizes in `bucket`.
pub(super) fn operation(
    collective: &Collective,
    bucket: &Bucket,
    member: usize,
    members: usize,
) -> Operation {
    let Collective { pattern, pitch, ref count, .. } = *collective;
    let bound = |count: &Expr| bucket.bound(count).min(pitch);
    let between = |sender: usize, receiver: usize| {
        bound(&count.bind(Role::Sender, &[sender]).bind(Role::Receiver, &[receiver]))
    };
    let pieces = |count: &dyn Fn(usize) -> usize| {
        (0..members).map(|other| Piece { offset: other * pitch, count: count(other) }).collect()
    };
    // Equal pieces are faster than exact ones, except in an all-to-all, where many may be empty.
    let most = bound(count);
    match pattern {
        Pattern::AllReduce(op) => Operation::AllReduce { op: reduction(op), count: most },
        Pattern::AllGather => Operation::AllGather { pieces: pieces(&|_| most) },
        Pattern::ReduceScatter(op) => {
            Operation::ReduceScatter { op: reduction(op), pieces: pieces(&|_| most) }
        }
        Pattern::AllToAll => Operation::AllToAll {
            send: pieces(&|receiver| between(member, receiver)),
            receive: pieces(&|sender| between(sender, member)),
        },
    }
}

#[cfg(test)]
mod tests {
    use shardstep_sharding::Var;

    use super::*;

    #[test]
    fn both_ends_of_an_all_to_all_agree_on_each_piece() {
        let [sender, receiver] =
            [Role::Sender, Role::Receiver].map(|role| Expr::from(Var::below(role, 0, 3)));
        let size = Expr::from(Var { role: Role::Size, id: 0, min: 0, max: 50 });
        let count = (receiver - sender).at_least(0) * size;
        let collective =
            Collective { pattern: Pattern::AllToAll, axes: vec![0], input: 0, output: 1, pitch: 100, count };
        let counts = |member| match operation(&collective, &Bucket::around(&[5], &[0]), member, 3) {
            Operation::AllToAll { send, receive } => [send, receive].map(|p| [0, 1, 2].map(|i| p[i].count)),
            other => panic!("{other:?}"),
        };
        assert_eq!(
            [0, 1, 2].map(counts),
            [[[0, 8, 16], [0; 3]], [[0, 0, 8], [8, 0, 0]], [[0; 3], [16, 8, 0]]]
        );
    }
}
