//! The gated delta rule. For each token, a head's state `S [key size, value size]` decays, and then learns the token's value:
//! `S += key * (value - key · S) * rate`. The token's output is `query · S`.

use shardstep::{DType, Dim, Keep, Tensor, Tree, scan};

use super::norms::widened;

/// The tokens of a chunk are worked out together, by matmuls.
const CHUNK: usize = 64;

/// All have the dimensions `[batch, tokens]` first. A group of value heads shares each key head.
#[derive(Clone, Copy, Tree)]
pub(super) struct Tokens<T = Tensor> {
    /// `[.., heads, key size]`, as are the keys.
    pub queries: T,
    pub keys: T,
    /// `[.., heads, group, value size]`.
    pub values: T,
    /// The logarithm of what the state is multiplied by, `[.., heads, group]`, in at least `f32` as are the rates.
    pub decays: T,
    pub rates: T,
    /// A token at position 0 starts from a state of zeros.
    pub positions: T,
}

impl Tokens {
    /// The outputs in the shape of the values, and what becomes of the `state [batch, heads, group, key size, value size]`.
    /// With `ends [batch, count]`, it gives the state after each of those tokens, as `[batch, count, ..]`.
    pub fn apply(self, state: Tensor, ends: Option<Tensor>) -> (Tensor, Tensor) {
        let goes_on = self.positions.narrow(1, 0, 1).gt(0).unsqueeze(2).unsqueeze(3).unsqueeze(4);
        let state = goes_on.select(state, 0.0);
        if self.keys.dim(1).known() == Some(1) && ends.is_none() {
            self.step(state)
        } else {
            self.in_chunks(state, ends)
        }
    }

    fn step(self, state: Tensor) -> (Tensor, Tensor) {
        let Tokens { queries, keys, values, decays, rates, .. } = self.map_tensors(|_, x| x.squeeze(1));
        let [queries, keys] = [queries, keys].map(|x| widened(x).unsqueeze(2).unsqueeze(4));
        let kept = decays.exp().unsqueeze(3);
        let learnt = (widened(values) - (state * keys).sum(3) * kept) * rates.unsqueeze(3);
        let state = state * kept.unsqueeze(4) + keys * learnt.unsqueeze(3);
        ((state * queries).sum(3).cast(values.dtype()).unsqueeze(1), state)
    }

    /// Within a chunk, what each token learns solves a triangular system. Only the states between chunks are made in turn.
    fn in_chunks(self, state: Tensor, ends: Option<Tensor>) -> (Tensor, Tensor) {
        let (length, dtype) = (self.keys.dim(1), self.values.dtype());
        let size = length.known().map_or(CHUNK, |length| length.next_power_of_two().clamp(2, CHUNK));
        // The letters are n for chunks, b for rows, h and g for heads, i and j for tokens, and k and v for elements.
        let Tokens { queries, keys, values, decays, rates, positions } = self.chunked(size);
        let (place, positions) = (Tensor::arange(size), positions.unsqueeze(2).unsqueeze(2));
        let (gaps, totals) = (place.unsqueeze(1) - place, decays.cumsum(4));
        let sees = gaps.ge(0) & gaps.le(positions.unsqueeze(5));
        let left = sees.select(totals.unsqueeze(5) - totals.unsqueeze(4), f64::NEG_INFINITY).exp();
        let from_state = positions.gt(place).select(totals.exp(), 0.0);
        let [last, total] = [positions, totals].map(|x| x.narrow(4, size - 1, 1));
        let to_state = (place + last).ge(size - 1).select((total - totals).exp(), 0.0);
        let with_keys = |x| Tensor::einsum("nbhik,nbhjk->nbhij", x, keys).unsqueeze(3) * left;
        let weighted = |x: Tensor, weights: Tensor| (x * weights.unsqueeze(5)).cast(dtype);

        let solver = inverse(gaps.gt(0).select(with_keys(keys) * rates.unsqueeze(5), 0.0), size).cast(dtype);
        let chunks = Chunks {
            fresh: solver.matmul(weighted(values, rates)),
            reading: solver.matmul(weighted(keys.unsqueeze(3), rates * from_state)),
            writing: weighted(keys.unsqueeze(3), to_state),
            kept: from_state.narrow(4, size - 1, 1).unsqueeze(5),
        };
        let (before, learnt, state) = chunks.in_turn(state);
        let outputs = weighted(queries.unsqueeze(3), from_state).matmul(before)
            + with_keys(queries).cast(dtype).matmul(learnt);
        let state = ends.map_or(state, |ends| {
            // From here on, n counts the ends, and each has its own chunk.
            let like = |index: Tensor, x: Tensor| {
                (2..x.shape().len()).fold(index.transpose(0, 1), |index, _| index.unsqueeze(-1))
            };
            let [before, learnt, keys, totals, positions] =
                [before, learnt, keys, totals, positions].map(|x| x.gather(0, like(ends / size, x)));
            let end = like(ends - ends / size * size, totals);
            let [last, total] = [positions, totals].map(|x| x.gather(4, end));
            let to_state = (place.le(end) & (place + last).ge(end)).select((total - totals).exp(), 0.0);
            let kept = last.gt(end).select(total.exp(), 0.0).unsqueeze(5);
            (before * kept + turned(weighted(keys.unsqueeze(3), to_state)).matmul(learnt)).transpose(0, 1)
        });
        let mut shape = self.values.shape();
        shape[1] = outputs.dim(0) * size;
        (outputs.permute([1, 0, 4, 2, 3, 5]).reshape(shape).narrow(1, 0, length), state)
    }

    /// Each as `[chunks, batch, heads.., size]`, and then any elements. The last chunk is filled with tokens that change nothing.
    fn chunked(self, size: usize) -> Self {
        let length = self.keys.dim(1);
        let count = (length + (size - 1)) / size;
        let chunked = |x: Tensor, order: &[isize]| {
            let shape = x.shape();
            x.reshape([&[shape[0], count, Dim::from(size)], shape.get(2..).unwrap_or_default()].concat())
                .permute(order)
        };
        let padded = |x: Tensor, order: &[isize]| chunked(x.pad(1, 0, count * size - length), order);
        let (all, nearest) = (Tensor::arange(count * size), Tensor::arange(count * size).minimum(length - 1));
        Tokens {
            queries: padded(self.queries, &[1, 0, 3, 2, 4]),
            keys: padded(self.keys, &[1, 0, 3, 2, 4]),
            values: padded(self.values, &[1, 0, 3, 4, 2, 5]),
            decays: padded(self.decays, &[1, 0, 3, 4, 2]),
            rates: padded(self.rates, &[1, 0, 3, 4, 2]),
            positions: chunked(
                self.positions.cast(DType::I64).take(1, nearest) + (all - nearest),
                &[1, 0, 2],
            ),
        }
    }
}

/// What each chunk does to a state `S`: its tokens learn `fresh - reading S`, and it leaves `kept * S + writingᵀ learnt`.
#[derive(Clone, Copy, Tree)]
struct Chunks<T = Tensor> {
    fresh: T,
    reading: T,
    writing: T,
    kept: T,
}

impl Chunks {
    /// The state before each chunk, what its tokens learn, and the last state.
    fn in_turn(self, first: Tensor) -> (Tensor, Tensor, Tensor) {
        let (fixed, dtype) = (self.map_tensors(|_, x| x.stop_gradient()), self.fresh.dtype());
        let (last, (before, learnt)) = scan(first.stop_gradient(), &fixed, |state, chunk| {
            let before = state.cast(dtype);
            let learnt = chunk.fresh - chunk.reading.matmul(before);
            (chunk.after(state, learnt), (before, learnt))
        });
        // The scan's own gradient would work each chunk out again, and make all gradients in its small trips.
        let inputs = [first, self.fresh, self.reading, self.writing, self.kept];
        let states = before.with_gradient(inputs, move |gradients| {
            let backwards =
                (gradients, fixed.reading, fixed.writing, fixed.kept).map_tensors(|_, x| x.flip(0));
            let (of_first, found) =
                scan(first.zeros_like(), &backwards, |later, (own, reading, writing, kept)| {
                    let of_learnt = writing.matmul(later.cast(dtype));
                    (later * kept + own - turned(reading).matmul(of_learnt), (later.cast(dtype), of_learnt))
                });
            let (later, of_learnt) = found.map_tensors(|_, x| x.flip(0));
            let of_kept = (widened(later) * before).sum(Keep([4, 5]));
            vec![
                of_first,
                of_learnt,
                -of_learnt.matmul(turned(before)),
                learnt.matmul(turned(later)),
                of_kept,
            ]
        });
        // The scan has made these values too. Made of the states, they lead a gradient there.
        let (afresh, end) =
            (self.fresh - self.reading.matmul(states), |x: Tensor| x.narrow(0, x.dim(0) - 1, 1).squeeze(0));
        let learnt = learnt.with_gradient([afresh], |gradient| vec![gradient]);
        let again = self.map_tensors(|_, x| end(x)).after(widened(end(states)), end(learnt));
        (states, learnt, last.with_gradient([again], |gradient| vec![gradient]))
    }

    fn after(self, state: Tensor, learnt: Tensor) -> Tensor {
        state * self.kept + turned(self.writing).matmul(learnt)
    }
}

fn turned(matrices: Tensor) -> Tensor {
    matrices.transpose(-1, -2)
}

/// The inverse of one plus each strictly `lower` triangular matrix, whose `size` is a power of two. It doubles the diagonal blocks
/// that are inverted. A series of powers would take as many matmuls, but lose all precision where keys repeat.
fn inverse(lower: Tensor, size: usize) -> Tensor {
    let (rows, columns) = (Tensor::arange(size).unsqueeze(1), Tensor::arange(size));
    let between = |half: usize| ((rows ^ columns) / half).eq(1).select(lower, 0.0);
    let pairs = rows.eq(columns).select(1.0, -between(1));
    let whole =
        (1..size.ilog2()).fold(pairs, |known, level| known - known.matmul(between(1 << level)).matmul(known));
    let back = turned(whole.stop_gradient());
    whole.with_gradient([lower], move |gradient| vec![-back.matmul(gradient).matmul(back)])
}
