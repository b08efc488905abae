//! The rotary position embedding.

use shardstep::{DType, Tensor};

/// The turn of each pair of a head's elements at each position. Make one for a pass, and give it to all layers.
#[derive(Clone, Copy)]
pub struct Rotary {
    cos: Tensor,
    sin: Tensor,
    is_interleaved: bool,
}

impl Rotary {
    /// The usual radians per position, for each pair in heads of this `size`. Scale them for a longer context.
    #[track_caller]
    pub fn frequencies(size: usize, theta: f64) -> Tensor {
        let exponents = (Tensor::arange(size / 2) * 2).cast(DType::F32) / size;
        1.0 / Tensor::full((), theta, DType::F32).pow(exponents)
    }

    /// For `positions [batch or 1, tokens]`. The angles are in `f32`, whatever `dtype` they then apply to.
    #[track_caller]
    pub fn new(frequencies: Tensor, positions: Tensor, dtype: DType) -> Self {
        Rotary::scaled(frequencies, positions, 1.0, dtype)
    }

    /// The same, but it also multiplies what it turns by `amplitude`, as YaRN does.
    #[track_caller]
    pub fn scaled(frequencies: Tensor, positions: Tensor, amplitude: f64, dtype: DType) -> Self {
        let angles = positions.cast(DType::F32).unsqueeze(-1) * frequencies;
        let [cos, sin] = [angles.cos(), angles.sin()]
            .map(|x| if amplitude == 1.0 { x } else { x * amplitude }.cast(dtype));
        Rotary { cos, sin, is_interleaved: false }
    }

    /// Takes each pair from neighbouring elements, as DeepSeek does. The result has the usual order.
    #[must_use]
    pub fn interleaved(self) -> Self {
        Rotary { is_interleaved: true, ..self }
    }

    /// Turns `x [batch, tokens, heads.., size]`. With `n` frequencies, element `i` pairs with element `i + n`, and those
    /// from `2 * n` on stay as they are.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        let over_heads = |table: Tensor| (3..x.shape().len()).fold(table, |table, _| table.unsqueeze(2));
        let (cos, sin, half) = (over_heads(self.cos), over_heads(self.sin), self.cos.dim(-1));
        let side = |side: usize| match self.is_interleaved {
            true => x.slice(-1, side, half * 2, 2),
            false => x.narrow(-1, half * side, half),
        };
        let (a, b, rest) = (side(0), side(1), x.dim(-1) - half * 2);
        let unturned = (rest.known() != Some(0)).then(|| x.narrow(-1, half * 2, rest));
        Tensor::cat(Vec::from_iter([a * cos - b * sin, b * cos + a * sin].into_iter().chain(unturned)), -1)
    }
}
