//! The gated delta rule on chunks of tokens, and its gradient. Both make the states between chunks in turn, and all else at once.
//!
//! The letters are g for the value heads of a group, i and j for tokens, and k and v for elements.

use shardstep::{Keep, Tensor, Tree, scan};

use super::norms::widened;

/// Blocks up to this size would fill too little of any matmul's tile.
const MOST_SUMMED_BLOCK: usize = 8;

/// All have the dimensions `[chunks, batch, heads]` first. With the state `S` before a chunk, its tokens learn the `L` that solves
/// `(1 + overlaps) L = rates * (values - from_state * keys S)`.
#[derive(Clone, Copy, Tree)]
pub(super) struct Chunks<T = Tensor> {
    /// `[.., i, k]`, as are the keys.
    pub queries: T,
    pub keys: T,
    /// `[.., g, i, v]`.
    pub values: T,
    /// How much token i puts out of what token j has learnt, `[.., g, i, j]`.
    pub scores: T,
    /// How much less it learns for that. It is strictly lower triangular.
    pub overlaps: T,
    /// `[.., g, i, 1]`, as are the next two.
    pub rates: T,
    /// What is left of `S` at a token.
    pub from_state: T,
    /// What is left of a token at the chunk's end.
    pub to_state: T,
    /// What is left of `S` there, `[.., g, 1, 1]`.
    pub kept: T,
}

pub(super) struct Solution {
    /// In the shape of the values.
    pub outputs: Tensor,
    /// The state after the last chunk.
    pub last: Tensor,
    /// Each chunk's `S` and `L`, which have no gradient.
    pub before: Tensor,
    pub learnt: Tensor,
}

/// What the gradient needs of the forward pass.
#[derive(Clone, Copy)]
struct Saved {
    chunks: Chunks,
    /// The inverse of `1 + overlaps`.
    solver: Tensor,
    /// `L` falls by `reading S`.
    reading: Tensor,
    before: Tensor,
    learnt: Tensor,
}

impl Chunks {
    /// For chunks of this `size`, a power of two, and the state before the `first`.
    pub fn solve(self, first: Tensor, size: usize) -> Solution {
        let (chunks, dtype) = (self.map_tensors(|_, x| x.stop_gradient()), self.values.dtype());
        let Chunks { queries, keys, values, scores, overlaps, rates, from_state, to_state, kept } = chunks;
        let solver = inverse(overlaps, size);
        let weighted = |weights: Tensor| (solver * turned(weights)).cast(dtype);
        let fresh = weighted(rates).matmul(values);
        let reading = Tensor::einsum("...gij,...jk->...gik", weighted(rates * from_state), keys);
        let each = (fresh, reading, keys, to_state, kept);
        let (last, (before, learnt)) =
            scan(first.stop_gradient(), &each, |state, (fresh, reading, keys, to_state, kept)| {
                let before = state.cast(dtype);
                let learnt = fresh - reading.matmul(before);
                (state * kept + written(keys, learnt, to_state), (before, learnt))
            });
        let (earlier, own) = (read(queries, before), scores.matmul(learnt));
        let outputs = (earlier * from_state + own).cast(dtype);

        // The scan's own gradient would work each chunk out again, and make all gradients in its small trips.
        let (saved, inputs) = (Saved { chunks, solver, reading, before, learnt }, self.listed(first));
        Solution {
            outputs: outputs.with_gradient(&inputs, move |given| saved.gradients(given, last.zeros_like())),
            last: last.with_gradient(&inputs, move |given| saved.gradients(outputs.zeros_like(), given)),
            before,
            learnt,
        }
    }

    fn listed(self, state: Tensor) -> Vec<Tensor> {
        let Chunks { queries, keys, values, scores, overlaps, rates, from_state, to_state, kept } = self;
        vec![queries, keys, values, scores, overlaps, rates, from_state, to_state, kept, state]
    }
}

impl Saved {
    /// Those of the chunks and of the first state, from those of the outputs and of the last state.
    fn gradients(self, of_outputs: Tensor, of_last: Tensor) -> Vec<Tensor> {
        let Saved { chunks, solver, reading, before, learnt } = self;
        let Chunks { queries, keys, values, scores, rates, from_state, to_state, kept, .. } = chunks;
        let dtype = values.dtype();
        let direct = (written(queries, of_outputs, from_state), turned(scores).matmul(of_outputs));
        let backwards = (direct, reading, keys, to_state, kept).map_tensors(|_, x| x.flip(0));
        let (of_first, found) =
            scan(of_last, &backwards, |later, ((of_before, of_learnt), reading, keys, to_state, kept)| {
                let of_after = later.cast(dtype);
                let of_learnt = (read(keys, of_after) * to_state + of_learnt).cast(dtype);
                (later * kept + of_before - turned(reading).matmul(of_learnt), (of_after, of_learnt))
            });
        let (of_after, of_learnt) = found.map_tensors(|_, x| x.flip(0));
        let of_right_side = turned(solver).matmul(of_learnt);

        // The gradients of the queries, of the keys that read and of those that write, but for a weight of each token.
        let [asked, known, told] = [(of_outputs, before), (of_right_side, before), (learnt, of_after)]
            .map(|(rows, state)| rows.matmul(turned(state)));
        let dot = |a: Tensor, b: Tensor| (widened(a) * b).sum(Keep(-1));
        let of_known = dot(known, keys.unsqueeze(3));
        let gradients = Chunks {
            queries: (asked * from_state).sum(3).cast(dtype),
            keys: (told * to_state - known * (rates * from_state)).sum(3).cast(dtype),
            values: (of_right_side * rates).cast(dtype),
            scores: of_outputs.matmul(turned(learnt)),
            overlaps: -of_right_side.matmul(turned(learnt)),
            rates: dot(of_right_side, values) - of_known * from_state,
            from_state: dot(asked, queries.unsqueeze(3)) - of_known * rates,
            to_state: dot(told, keys.unsqueeze(3)),
            kept: dot(of_after, before).sum(Keep(-2)),
        };
        gradients.listed(of_first)
    }
}

/// What each of the `keys` finds in the `states` of its group.
fn read(keys: Tensor, states: Tensor) -> Tensor {
    Tensor::einsum("...ik,...gkv->...giv", keys, states)
}

/// The states that hold these `values` under the `keys`, with a weight for each.
pub(super) fn written(keys: Tensor, values: Tensor, weights: Tensor) -> Tensor {
    Tensor::einsum("...ik,...giv->...gkv", keys, (values * weights).cast(values.dtype()))
}

fn turned(matrices: Tensor) -> Tensor {
    matrices.transpose(-1, -2)
}

/// The inverse of one plus each strictly `lower` triangular matrix, whose `size` is a power of two. It doubles the diagonal blocks
/// that are inverted. A series of powers would lose all precision where keys repeat.
fn inverse(lower: Tensor, size: usize) -> Tensor {
    let shape = lower.shape();
    let after_batch = |sizes: &[usize]| {
        Vec::from_iter(shape[..shape.len() - 2].iter().copied().chain(sizes.iter().map(|&size| size.into())))
    };
    let ones = widened(Tensor::ones(after_batch(&[size, 1, 1]), lower.dtype()));
    let whole = (0..size.ilog2()).fold(ones, |blocks, level| {
        let (half, count) = (1 << level, size >> (level + 1));
        let all = lower.reshape(after_batch(&[count, 2 * half, count, 2 * half]));
        let below = all.narrow(-3, half, half).narrow(-1, 0, half);
        let diagonal =
            Tensor::arange(count).reshape([vec![1; shape.len() - 2], vec![count, 1, 1, 1]].concat());
        let below = widened(below.gather(-2, diagonal).squeeze(-2));
        let [first, second] = [0, 1].map(|start| blocks.slice(-3, start, 2 * count, 2));
        let product = |a: Tensor, b: Tensor| {
            if half <= MOST_SUMMED_BLOCK { (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2) } else { a.matmul(b) }
        };
        let corner = -product(product(second, below), first);
        let dtype = if count == 1 { lower.dtype() } else { corner.dtype() };
        let row = |parts: [Tensor; 2]| Tensor::cat(parts.map(|part| part.cast(dtype)), -1);
        Tensor::cat([row([first, first.zeros_like()]), row([corner, second])], -2)
    });
    whole.squeeze(-3)
}
