//! Dropout whose masks depend on no mesh and no micro-batch.

use shardstep::Tensor;

/// Drops elements of the hidden states that pass through it. By default, none.
#[derive(Default)]
pub(crate) struct Dropout {
    /// The rate, and the key `[batch, 1, 1]` of each row for the next use.
    active: Option<(f64, Tensor)>,
}

impl Dropout {
    /// Each use adds 1 to the `keys [batch]`, which should so lie far apart.
    pub fn new(rate: f64, keys: Tensor) -> Self {
        Dropout { active: (rate > 0.0).then(|| (rate, keys.unsqueeze(1).unsqueeze(2))) }
    }

    /// For `x [batch, t, width]`.
    pub fn forward(&mut self, x: Tensor) -> Tensor {
        let Some((rate, keys)) = &mut self.active else { return x };
        *keys += 1;
        x.dropout(*rate, *keys)
    }
}
