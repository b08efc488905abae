//! The convolution as a layer.

use shardstep::{Tensor, Tree, WindowOptions};

use super::{
    linear::{computed_in, initial},
    norms::along_channels,
};

/// [`Tensor::conv1d`] or [`Tensor::conv2d`] with its weight, and perhaps a bias.
#[derive(Clone, Tree)]
#[non_exhaustive]
pub struct Conv<T = Tensor> {
    /// `[outputs, inputs, size..]`.
    pub weight: T,
    /// `[outputs]`.
    pub bias: Option<T>,
    /// Its stride, padding and dilation.
    #[tree(default = WindowOptions::new())]
    pub options: WindowOptions,
}

impl Conv {
    /// A layer with a bias, whose `size` has one number or two. Each output sees so many `inputs`, so a layer for an input
    /// with `g` times as many channels has `g` groups.
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize, size: impl AsRef<[usize]>, options: WindowOptions) -> Self {
        let shape = [&[outputs, inputs], size.as_ref()].concat();
        let fan_in = shape[1..].iter().copied().fold(1, usize::saturating_mul);
        Conv { weight: initial(shape, fan_in), bias: Some(initial([outputs], fan_in)), options }
    }

    /// This layer without its bias.
    pub fn without_bias(self) -> Self {
        Conv { bias: None, ..self }
    }

    /// From `x [batch, channels, positions..]` to `[batch, outputs, positions..]`.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        let weight = self.weight.cast(computed_in(x));
        let y = if weight.shape().len() == 3 {
            x.conv1d(weight, &self.options)
        } else {
            x.conv2d(weight, &self.options)
        };
        self.bias.map_or(y, |bias| y + along_channels(bias.cast(y.dtype()), y))
    }
}
