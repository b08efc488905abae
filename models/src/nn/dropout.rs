//! Dropout and jitter whose random numbers depend on no mesh and no micro-batch.

use shardstep::{Tensor, Tree};

/// Drops elements of the tensors that pass through it. The default drops none, as in evaluation.
#[derive(Clone, Tree)]
pub struct Dropout<T = Tensor> {
    /// In training, the rate, and the key of each row for the latest use.
    active: Option<(f64, T)>,
}

impl Default for Dropout {
    fn default() -> Self {
        Dropout { active: None }
    }
}

impl Dropout {
    /// For training. A row's random numbers follow from its integer in `keys [batch]`, or a token's from `keys [batch, t]`.
    /// Each use adds 1 to those, so they should lie far apart, and differ from step to step.
    pub fn new(rate: f64, keys: Tensor) -> Self {
        Dropout { active: Some((rate, keys)) }
    }

    /// For `x [batch, ..]`.
    #[track_caller]
    pub fn forward(&mut self, x: Tensor) -> Tensor {
        let rate = self.active.map_or(0.0, |(rate, _)| rate);
        self.next_keys(x, rate).map_or(x, |keys| x.dropout(rate, keys))
    }

    /// In training, multiplies each element of `x [batch, ..]` by a uniform number within `spread` of 1.
    pub(crate) fn jitter(&mut self, x: Tensor, spread: f64) -> Tensor {
        let factors = |keys| Tensor::uniform_keyed(x.shape(), keys) * (2.0 * spread) + (1.0 - spread);
        self.next_keys(x, spread).map_or(x, |keys| x * factors(keys).cast(x.dtype()))
    }

    /// Keys that broadcast to `x`, unless there is no training or the `noise` is 0.
    fn next_keys(&mut self, x: Tensor, noise: f64) -> Option<Tensor> {
        let (_, keys) = self.active.as_mut().filter(|_| noise != 0.0)?;
        *keys += 1;
        Some((keys.shape().len()..x.shape().len()).fold(*keys, |keys, _| keys.unsqueeze(-1)))
    }
}
