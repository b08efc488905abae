//! The gated delta rule. For each token, a head's state `S [key size, value size]` decays, and then learns the token's value:
//! `S += key * (value - key · S) * rate`. The token's output is `query · S`.

use shardstep::{DType, Dim, Tensor, Tree};

use super::{
    delta_chunks::{Chunks, Solution, written},
    norms::widened,
};

/// The tokens of a chunk are worked out together, by matmuls.
const CHUNK: usize = 128;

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
    /// With `ends [batch, count]`, it gives the state after each of those tokens, as `[batch, count, ..]`, which has no gradient.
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
        let left =
            sees.select(totals.unsqueeze(5) - totals.unsqueeze(4), f64::NEG_INFINITY).exp().cast(dtype);
        let from_state = positions.gt(place).select(totals.exp(), 0.0);
        let [last, total] = [positions, totals].map(|x| x.narrow(4, size - 1, 1));
        let to_state = (place + last).ge(size - 1).select((total - totals).exp(), 0.0);
        let with_keys = |x| {
            let products = Tensor::einsum("nbhik,nbhjk->nbhij", x, keys);
            let decayed = products.unsqueeze(3) * left;
            // This needs neither the products nor a wide `left`.
            decayed.with_gradient([products, totals], move |gradient| {
                let of_logarithm = widened(gradient * decayed);
                vec![(gradient * left).sum(3), of_logarithm.sum(5) - of_logarithm.sum(4)]
            })
        };
        let [rates, from_state, to_state] = [rates, from_state, to_state].map(|x| x.unsqueeze(5));
        let chunks = Chunks {
            queries,
            keys,
            values,
            scores: with_keys(queries),
            overlaps: gaps.gt(0).select((with_keys(keys) * rates).cast(dtype), 0.0),
            rates,
            from_state,
            to_state,
            kept: from_state.narrow(4, size - 1, 1),
        };
        let Solution { outputs, before, learnt, last } = chunks.solve(state, size);
        let state = ends.map_or(last, |ends| {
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
            (before * kept + written(keys, learnt, to_state.unsqueeze(5))).transpose(0, 1)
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
