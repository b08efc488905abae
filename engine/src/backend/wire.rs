//! A program's collectives, as the communicators take them.

use shardstep_collectives::{Collective as Operation, Piece, Reduce};
use shardstep_sharding::{Expr, Role};

use crate::{
    dtype::DType,
    error::Result,
    ir::{
        graph::op::ReduceOp,
        local::{Parcel, Pattern, Pieces},
        program::Collective,
    },
};

fn reduction(op: ReduceOp) -> Reduce {
    match op {
        ReduceOp::Sum => Reduce::Sum,
        ReduceOp::Max => Reduce::Max,
        ReduceOp::Min => Reduce::Min,
    }
}

/// What `member` of a group of `members` runs for `collective`, where `count` gives the value of a count.
/// With `equal`, all pieces have the size of the largest, except in an all-to-all, where many may be empty.
pub(crate) fn operation(
    collective: &Collective,
    (member, members): (usize, usize),
    equal: bool,
    count: &dyn Fn(&Expr) -> Result<usize>,
) -> Result<Operation> {
    let (pitch, formula) = match &collective.pieces {
        Pieces::Pitched { pitch, count } | Pieces::Counted { pitch, count, .. } => (*pitch, count),
        Pieces::Listed { send, receive } => {
            let pieces = |parcels: &[Parcel]| -> Result<_> {
                let mut pieces = vec![Piece { offset: 0, count: 0 }; members];
                for parcel in parcels {
                    pieces[parcel.member] =
                        Piece { offset: parcel.offset, count: count(&parcel.count)?.min(parcel.room) };
                }
                Ok(pieces)
            };
            return Ok(Operation::AllToAll { send: pieces(send)?, receive: pieces(receive)? });
        }
    };
    let between = |sender: usize, receiver: usize| match equal && collective.pattern != Pattern::AllToAll {
        true => count(formula),
        false => count(&formula.bind(Role::Sender, &[sender]).bind(Role::Receiver, &[receiver])),
    };
    let pieces = |count: &dyn Fn(usize) -> Result<usize>| -> Result<Vec<_>> {
        (0..members)
            .map(|other| Ok(Piece { offset: other * pitch, count: count(other)?.min(pitch) }))
            .collect()
    };
    let (send, receive) = (|| pieces(&|to| between(member, to)), || pieces(&|from| between(from, member)));
    Ok(match collective.pattern {
        Pattern::AllReduce(op) => {
            Operation::AllReduce { op: reduction(op), count: between(member, member)?.min(pitch) }
        }
        Pattern::AllGather => Operation::AllGather { pieces: receive()? },
        Pattern::ReduceScatter(op) => Operation::ReduceScatter { op: reduction(op), pieces: send()? },
        Pattern::AllToAll => Operation::AllToAll { send: send()?, receive: receive()? },
        Pattern::Send(to) => Operation::Send { to, count: between(member, to)?.min(pitch) },
        Pattern::Receive(from) => Operation::Receive { from, count: between(from, member)?.min(pitch) },
    })
}

/// The bytes that `member` of a group of `members` sends to others. An all-reduce counts as a ring.
pub(crate) fn sent_bytes(operation: &Operation, (member, members): (usize, usize), dtype: DType) -> usize {
    let to_others =
        |pieces: &[Piece]| pieces.iter().map(|piece| piece.count).sum::<usize>() - pieces[member].count;
    match operation {
        Operation::AllReduce { count, .. } => (2 * (members - 1) * count * dtype.bytes()).div_ceil(members),
        Operation::AllGather { pieces } => (members - 1) * pieces[member].count * dtype.bytes(),
        Operation::ReduceScatter { pieces, .. } | Operation::AllToAll { send: pieces, .. } => {
            to_others(pieces) * dtype.bytes()
        }
        Operation::Send { count, .. } => count * dtype.bytes(),
        Operation::Broadcast { .. } | Operation::Receive { .. } => 0,
    }
}

/// The elements that must go from `member` of a group of `members` to each, and then those that must come from each.
pub(crate) fn counts(collective: &Collective, (member, members): (usize, usize)) -> Vec<Expr> {
    let count = |sender: usize, receiver: usize, is_sent: bool| match &collective.pieces {
        Pieces::Pitched { count, .. } | Pieces::Counted { count, .. } => {
            count.bind(Role::Sender, &[sender]).bind(Role::Receiver, &[receiver])
        }
        Pieces::Listed { send, receive } => {
            let (parcels, other) = if is_sent { (send, receiver) } else { (receive, sender) };
            parcels.iter().filter(|parcel| parcel.member == other).map(|parcel| &parcel.count).sum()
        }
    };
    (0..members)
        .map(|to| count(member, to, true))
        .chain((0..members).map(|from| count(from, member, false)))
        .collect()
}
