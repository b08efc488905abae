//! The rotary position embedding.

use std::f64::consts::TAU;

use shardstep::{DType, Tensor};

use crate::config::{Rope, RopeScaling};

/// The turn of each pair of a head's elements, at each position: `[batch, t, d / 2]`.
pub(crate) struct Rotary {
    cos: Tensor,
    sin: Tensor,
    half: usize,
}

impl Rotary {
    /// The angles are in `f32`, whatever `dtype` they then apply to.
    pub fn new(rope: Rope, head_dim: usize, positions: Tensor, dtype: DType) -> Self {
        let angles = positions.cast(DType::F32).unsqueeze(-1) * frequencies(rope, head_dim);
        Rotary { cos: angles.cos().cast(dtype), sin: angles.sin().cast(dtype), half: head_dim / 2 }
    }

    /// Turns `x [batch, t, heads.., d]`, in which element `i` pairs with element `i + d / 2`.
    pub fn forward(&self, x: Tensor) -> Tensor {
        let over_heads = |table: Tensor| (3..x.shape().len()).fold(table, |table, _| table.unsqueeze(2));
        let (cos, sin) = (over_heads(self.cos), over_heads(self.sin));
        let (a, b) = (x.narrow(-1, 0, self.half), x.narrow(-1, self.half, self.half));
        Tensor::cat([a * cos - b * sin, b * cos + a * sin], -1)
    }
}

/// Radians per position, for each pair.
fn frequencies(rope: Rope, head_dim: usize) -> Tensor {
    let exponents = (Tensor::arange(head_dim / 2) * 2).cast(DType::F32) / head_dim;
    let plain = 1.0 / Tensor::full((), rope.theta, DType::F32).pow(exponents);
    match rope.scaling {
        RopeScaling::None => plain,
        RopeScaling::Linear { factor } => plain / factor,
        RopeScaling::Llama3 { factor, low, high, original_context } => {
            let turns = plain * (original_context / TAU);
            let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
            (1.0 - kept) * plain / factor + kept * plain
        }
    }
}
