//! Choosing tokens from logits, in tensor ops, so that it happens on the device. Each row has settings of its own.

use shardstep::{DType, Keep, Tensor, Tree};

/// Tokens whose logit is this far below the best have a negligible probability, even all together.
const SEARCH_RANGE: f32 = 32.0;
/// Each round of the search for a threshold tries this many values. The rounds leave a gap of 1e-6.
const CANDIDATES: usize = 32;
const ROUNDS: usize = 5;
/// Half the gap between uniform numbers. It stands in for 0, whose noise would be infinite.
const LEAST_UNIFORM: f32 = 1.0 / (1 << 25) as f32;
/// Stands for the token of a row whose logits are not finite.
pub(super) const NO_TOKEN: i64 = -1;

/// The work that any row of a step needs. A step does no other.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Needs {
    pub draws: bool,
    pub top_k: bool,
    pub top_p: bool,
    /// The most logits of a row that penalties or a bias change.
    pub edits: usize,
    pub logprobs: Option<usize>,
}

pub(super) struct Settings {
    /// `[lanes, rows, 2]`: the seat and the random key.
    pub integers: Tensor,
    /// `[lanes, rows, 4]`: the temperature, top-k, top-p and min-p.
    pub floats: Option<Tensor>,
    /// The tokens `[lanes, rows, edits]` whose logits change, and `[lanes, rows, edits, 2]` the repetition penalty and the bias of each.
    pub edits: Option<(Tensor, Tensor)>,
}

/// All begin with `[lanes, rows]`.
#[derive(Tree)]
pub(super) struct Choice<T = Tensor> {
    pub tokens: T,
    pub logprobs: Option<T>,
    /// The log-probabilities of the likeliest tokens, and those tokens.
    pub likeliest: Option<(T, T)>,
}

/// A token for each row of `logits [lanes, rows, vocab]`. Each also becomes the `latest` of its seat.
pub(super) fn choose(
    needs: Needs,
    logits: Tensor,
    latest: &mut Option<Tensor>,
    settings: &Settings,
) -> Choice {
    let (raw, [seats, keys]) = (logits.cast(DType::F32), settings.integers.split(2, [1, 1]));
    let edited = settings.edits.map_or(raw, |(tokens, changes)| {
        let (old, [penalty, bias]) = (raw.gather(2, tokens), changes.split(3, [1, 1]).map(|x| x.squeeze(3)));
        raw.scatter(
            2,
            tokens,
            (old.gt(0.0).select(old / penalty, old * penalty) + bias).clamp(f32::MIN, f32::MAX),
        )
    });
    let tokens = settings.floats.map_or(edited, |floats| with_noise(needs, edited, floats, keys)).argmax(-1);
    *latest = latest.map(|latest| latest.scatter(1, seats.squeeze(2), tokens));
    let all = needs.logprobs.map(|_| raw.log_softmax(-1));
    Choice {
        tokens: raw.max(-1).abs().lt(f32::INFINITY).select(tokens, NO_TOKEN),
        logprobs: all.map(|all| all.gather(2, tokens.unsqueeze(2)).squeeze(2)),
        likeliest: all.zip(needs.logprobs.filter(|&count| count > 0)).map(|(all, count)| all.topk(count, -1)),
    }
}

/// Scores of which each token's is the greatest with just its probability.
fn with_noise(needs: Needs, logits: Tensor, floats: Tensor, keys: Tensor) -> Tensor {
    let [temperature, top_k, top_p, min_p] = floats.split(2, [1; 4]);
    let draws = temperature.gt(0.0);
    let scaled = (logits - logits.max(Keep(-1))) / draws.select(temperature, 1.0);
    let mut least = top_k.zeros_like() - f32::INFINITY;
    if needs.top_k {
        least = top_k.gt(0.0).select(threshold(scaled, scaled.zeros_like() + 1.0, top_k), least);
    }
    if needs.top_p {
        let weights = scaled.ge(least).select(scaled.exp(), 0.0);
        least = top_p
            .lt(1.0)
            .select(threshold(scaled, weights, weights.sum(Keep(-1)) * top_p).maximum(least), least);
    }
    let gumbel = -(-Tensor::uniform_keyed(scaled.shape(), keys).maximum(LEAST_UNIFORM).log()).log();
    scaled.ge(least.maximum(min_p.log())).select(scaled + draws.select(gumbel, 0.0), f32::NEG_INFINITY)
}

/// For each row of `logits`, whose maximum is 0, the greatest value that tokens with the `needed` sum of `weights` reach.
/// Masked sums find it without a sort, which would have to gather a split vocabulary.
fn threshold(logits: Tensor, weights: Tensor, needed: Tensor) -> Tensor {
    let steps = (Tensor::arange(CANDIDATES) + 1).cast(DType::F32);
    let mut low = Tensor::full(needed.shape(), -SEARCH_RANGE, DType::F32);
    let mut gap = SEARCH_RANGE;
    for _ in 0..ROUNDS {
        gap /= CANDIDATES as f32;
        let candidates = low + steps * gap;
        let reached =
            logits.unsqueeze(-2).ge(candidates.unsqueeze(-1)).select(weights.unsqueeze(-2), 0.0).sum(-1);
        low = reached.ge(needed).select(candidates, low).max(Keep(-1));
    }
    low.minimum(0.0)
}
