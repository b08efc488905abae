//! Choosing a token from logits, in tensor ops, so that it happens on the device.

use shardstep::{DType, Keep, Tensor};

/// Tokens whose logit is this far below the best have a negligible probability, even all together.
const SEARCH_RANGE: f32 = 32.0;
/// Each round of the search for top-p's threshold tries this many values. The rounds leave a gap of 1e-6.
const CANDIDATES: usize = 32;
const ROUNDS: usize = 5;
/// Half the gap between uniform numbers. It stands in for 0, whose noise would be infinite.
const LEAST_UNIFORM: f32 = 1.0 / (1 << 25) as f32;

/// How the next token is chosen, as a request says. The default is greedy.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Sampling {
    pub temperature: f32,
    pub top_p: Option<f32>,
}

impl Sampling {
    /// A token for each row of `logits [batch, vocab]`, drawn with the random `keys [batch]`.
    pub(super) fn choose(&self, logits: Tensor, keys: Tensor) -> Tensor {
        if !self.temperature.is_normal() {
            return logits.argmax(-1);
        }
        let logits = logits.cast(DType::F32);
        let scaled = (logits - logits.max(Keep(-1))) / self.temperature;
        // With Gumbel noise added, each logit is the greatest with exactly its softmax probability.
        let uniform = Tensor::uniform_keyed(scaled.shape(), keys.unsqueeze(1)).maximum(LEAST_UNIFORM);
        let noisy = scaled - (-uniform.log()).log();
        match self.top_p.filter(|&top_p| top_p < 1.0) {
            Some(top_p) => scaled.ge(threshold(scaled, top_p)).select(noisy, f32::NEG_INFINITY).argmax(-1),
            None => noisy.argmax(-1),
        }
    }
}

/// The greatest value `[batch, 1]` that tokens with a probability of `top_p` in all reach, given `logits`
/// whose maximum is 0. Masked sums find it without a sort, which would have to gather a split vocabulary.
fn threshold(logits: Tensor, top_p: f32) -> Tensor {
    let weights = logits.exp();
    let needed = weights.sum(Keep(-1)) * top_p;
    let steps = (Tensor::arange(CANDIDATES) + 1).cast(DType::F32);
    let mut low = Tensor::full(needed.shape(), -SEARCH_RANGE, DType::F32);
    let mut gap = SEARCH_RANGE;
    for _ in 0..ROUNDS {
        gap /= CANDIDATES as f32;
        let candidates = low + steps * gap;
        let reached =
            logits.unsqueeze(1).ge(candidates.unsqueeze(2)).select(weights.unsqueeze(1), 0.0).sum(-1);
        low = reached.ge(needed).select(candidates, low).max(Keep(-1));
    }
    low.minimum(0.0)
}
