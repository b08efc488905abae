//! From the description of a rotary embedding to its angles.

use std::f64::consts::TAU;

use shardstep::{DType, Tensor};

use crate::{
    config::rope::{Rope, RopeScaling},
    nn::Rotary,
};

impl Rope {
    /// For tokens at `positions`, in sequences of these `lengths`. Both are `[batch or 1, tokens or 1]`.
    pub(super) fn rotary(&self, positions: Tensor, lengths: impl FnOnce() -> Tensor, dtype: DType) -> Rotary {
        let (plain, numbers) = (Rotary::frequencies(self.size, self.theta), Tensor::arange(self.size / 2));
        let blend = |kept: Tensor, factor: f64| (1.0 - kept) * plain / factor + kept * plain;
        let frequencies = match self.scaling {
            RopeScaling::None => plain,
            RopeScaling::Linear { factor, turned } => numbers.lt(turned).select(plain / factor, 0.0),
            RopeScaling::Llama3 { factor, low, high, original_context } => {
                blend(((plain * (original_context / TAU) - low) / (high - low)).clamp(0.0, 1.0), factor)
            }
            RopeScaling::Yarn { factor, first, last } => {
                blend(1.0 - ((numbers - first) / (last - first)).clamp(0.0, 1.0), factor)
            }
            RopeScaling::Long { ref short, ref long, original_context } => {
                let listed = |list: &[f64]| {
                    list.iter()
                        .enumerate()
                        .fold(plain.zeros_like(), |all, (at, &own)| numbers.eq(at).select(own, all))
                };
                plain / lengths().unsqueeze(-1).gt(original_context).select(listed(long), listed(short))
            }
        };
        let rotary = Rotary::scaled(frequencies, positions, self.amplitude, dtype);
        if self.is_interleaved { rotary.interleaved() } else { rotary }
    }
}
