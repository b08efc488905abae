//! Dropout and jitter whose random numbers depend on no mesh and no micro-batch.

use shardstep::Tensor;

/// Drops elements of the hidden states that pass through it. By default, none.
#[derive(Default)]
pub(crate) struct Dropout {
    /// In training, the rate, and the key `[batch, 1, 1]` of each row for the next use.
    active: Option<(f64, Tensor)>,
}

impl Dropout {
    /// Each use adds 1 to the `keys [batch]`, which should so lie far apart.
    pub fn new(rate: f64, keys: Tensor) -> Self {
        Dropout { active: Some((rate, keys.unsqueeze(1).unsqueeze(2))) }
    }

    /// For `x [batch, t, width]`.
    pub fn forward(&mut self, x: Tensor) -> Tensor {
        let Some((rate, keys)) = self.active.as_mut().filter(|(rate, _)| *rate > 0.0) else { return x };
        *keys += 1;
        x.dropout(*rate, *keys)
    }

    /// In training, multiplies each element of `x [batch, t, width]` by a uniform number within `spread` of 1.
    pub fn jitter(&mut self, x: Tensor, spread: f64) -> Tensor {
        let Some((_, keys)) = self.active.as_mut().filter(|_| spread > 0.0) else { return x };
        *keys += 1;
        x * (Tensor::uniform_keyed(x.shape(), *keys) * (2.0 * spread) + (1.0 - spread)).cast(x.dtype())
    }
}
