//! Norms of rows, and of channels over a batch.

use shardstep::{DType, Dim, Tensor, Tree};

use super::linear::computed_in;

/// [`Tensor::rms_norm`] with its gain.
#[derive(Clone, Tree)]
#[non_exhaustive]
pub struct RmsNorm<T = Tensor> {
    /// `[width]`, or several dimensions that are normalised as one.
    pub weight: T,
    /// What is added to the mean square.
    #[tree(default = f32::EPSILON.into())]
    pub eps: f64,
    /// What is added to the weight to give the gain. Gemma has 1 here.
    #[tree(default = 0.0)]
    pub offset: f64,
}

impl RmsNorm {
    /// A gain of ones.
    #[track_caller]
    pub fn new(width: usize, eps: f64) -> Self {
        RmsNorm::with_offset(&[width], eps, 0.0)
    }

    /// The same for any `shape`, and an `offset`.
    #[track_caller]
    pub fn with_offset(shape: &[usize], eps: f64, offset: f64) -> Self {
        RmsNorm { weight: Tensor::full(shape.to_vec(), 1.0 - offset, DType::F32), eps, offset }
    }

    /// For `x [.., width]`.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        let gain = if self.offset == 0.0 { self.weight } else { widened(self.weight) + self.offset };
        let (dims, wide) = (gain.shape().len() as isize, || widened(x));
        match dims {
            1 => x.rms_norm(gain, self.eps),
            _ => {
                let squares =
                    (0..dims).fold(wide().square().mean(Vec::from_iter(-dims..0)), |x, _| x.unsqueeze(-1));
                (wide() * (squares + self.eps).rsqrt() * widened(gain)).cast(computed_in(x))
            }
        }
    }
}

/// [`Tensor::layer_norm`] with its gain and its bias.
#[derive(Clone, Tree)]
#[non_exhaustive]
pub struct LayerNorm<T = Tensor> {
    /// `[width]`.
    pub weight: T,
    /// `[width]`.
    pub bias: T,
    /// What is added to the variance.
    #[tree(default = 1e-5)]
    pub eps: f64,
}

impl LayerNorm {
    /// A gain of ones, and a bias of zeros.
    #[track_caller]
    pub fn new(width: usize, eps: f64) -> Self {
        LayerNorm { weight: Tensor::ones([width], DType::F32), bias: Tensor::zeros([width], DType::F32), eps }
    }

    /// For `x [.., width]`.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        x.layer_norm(self.weight, self.bias, self.eps)
    }
}

/// Batch normalisation of `[batch, channels, ..]`. The statistics are those of the whole batch, however that is split.
/// An [`Optimizer`](crate::Optimizer) trains only the gain and the bias.
#[derive(Clone, Tree)]
#[non_exhaustive]
pub struct BatchNorm<T = Tensor> {
    /// `[channels]`, as are the next three.
    pub weight: T,
    /// What is added last.
    pub bias: T,
    /// The running mean of the batches' means.
    pub running_mean: T,
    /// That of their unbiased variances.
    pub running_var: T,
    /// How many batches there were, as an `i64`.
    pub num_batches_tracked: T,
    /// What is added to the variance.
    #[tree(default = 1e-5)]
    pub eps: f64,
    /// The share of each batch in the running statistics.
    #[tree(default = 0.1)]
    pub momentum: f64,
}

impl BatchNorm {
    /// With PyTorch's `eps` of 1e-5 and `momentum` of 0.1.
    #[track_caller]
    pub fn new(channels: usize) -> Self {
        let (zeros, ones) = (Tensor::zeros([channels], DType::F32), Tensor::ones([channels], DType::F32));
        BatchNorm {
            weight: ones,
            bias: zeros,
            running_mean: zeros,
            running_var: ones,
            num_batches_tracked: Tensor::zeros((), DType::I64),
            eps: 1e-5,
            momentum: 0.1,
        }
    }

    /// Normalises by the running statistics, as in evaluation.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        self.normalised(x, self.running_mean, self.running_var)
    }

    /// Normalises by the statistics of `x`, and moves the running ones towards those.
    #[track_caller]
    pub fn train(&mut self, x: Tensor) -> Tensor {
        let others = Vec::from_iter((0..x.shape().len() as isize).filter(|&dim| dim != 1));
        let count = others.iter().fold(Dim::from(1), |count, &dim| count * x.dim(dim));
        let wide = widened(x);
        let (mean, variance) = (wide.mean(others.clone()), wide.var(others, 0));
        let moved =
            |old: Tensor, new: Tensor| (old + (new.stop_gradient() - old) * self.momentum).cast(old.dtype());
        let unbiased = variance * count / (count.max(2) - 1);
        (self.running_mean, self.running_var) =
            (moved(self.running_mean, mean), moved(self.running_var, unbiased));
        self.num_batches_tracked += 1;
        self.normalised(x, mean, variance)
    }

    #[track_caller]
    fn normalised(&self, x: Tensor, mean: Tensor, variance: Tensor) -> Tensor {
        let spread = |each: Tensor| along_channels(each, x);
        let scale = (widened(variance) + self.eps).rsqrt() * self.weight;
        ((widened(x) - spread(mean)) * spread(scale) + spread(self.bias)).cast(computed_in(x))
    }
}

/// A number for `each` channel, in a shape that broadcasts to `x [batch, channels, ..]`.
#[track_caller]
pub(super) fn along_channels(each: Tensor, x: Tensor) -> Tensor {
    (2..x.shape().len()).fold(each, |each, _| each.unsqueeze(-1))
}

/// `x` in at least `f32`.
pub(crate) fn widened(x: Tensor) -> Tensor {
    if x.dtype() == DType::F64 { x } else { x.cast(DType::F32) }
}
