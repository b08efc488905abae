//! Activations, norms and losses, written in primitives.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use super::{operand::floating, reduce::Keep};
use crate::{
    dtype::DType,
    error::Result,
    trace::{
        build::{composite, show_shape},
        dim::Dim,
        handle::Tensor,
    },
};

impl Tensor {
    /// One over the square root.
    #[track_caller]
    pub fn rsqrt(self) -> Tensor {
        composite("rsqrt", &[self], || self.in_full_precision(|x| 1.0 / x.sqrt()))
    }

    /// `log(1 + x)`, which keeps its precision near 0.
    #[track_caller]
    pub fn log1p(self) -> Tensor {
        let log1p = |x: Tensor| {
            // The quotient makes up for the rounding of the sum.
            let sum = 1.0 + x;
            (sum.eq(1) | x.eq(f64::INFINITY)).select(x, sum.log() * (x / (sum - 1.0)))
        };
        composite("log1p", &[self], || self.with_derivative(log1p, |x| 1.0 / (1.0 + x)))
    }

    /// `exp(x) - 1`, which keeps its precision near 0.
    #[track_caller]
    pub fn expm1(self) -> Tensor {
        let expm1 = |x: Tensor| {
            let (power, half) = (x.exp(), (0.5 * x).tanh());
            x.abs().lt(0.5).select(half * (power + 1.0), power - 1.0)
        };
        composite("expm1", &[self], || self.with_derivative(expm1, Tensor::exp))
    }

    /// `log(1 + exp(x))`, without its overflow.
    #[track_caller]
    pub fn softplus(self) -> Tensor {
        let softplus = |x: Tensor| x.maximum(0) + (-x.abs()).exp().log1p();
        composite("softplus", &[self], || self.with_derivative(softplus, Tensor::sigmoid))
    }

    /// The logarithm of [`sigmoid`](Tensor::sigmoid), without its underflow.
    #[track_caller]
    pub fn log_sigmoid(self) -> Tensor {
        composite("log_sigmoid", &[self], || Ok(-(-self.cast(floating(self.element()?))).softplus()))
    }

    /// `1 / (1 + exp(-x))`.
    #[track_caller]
    pub fn sigmoid(self) -> Tensor {
        composite("sigmoid", &[self], || {
            let y = self.in_full_precision(|x| 1.0 / (1.0 + (-x).exp()))?;
            // The chain rule would multiply zero by infinity far below 0.
            y.derived(self, move |g| g * self.sigmoid() * (-self).sigmoid())
        })
    }

    /// Zero in the place of negative elements. The gradient at 0 is 0.
    #[track_caller]
    pub fn relu(self) -> Tensor {
        composite("relu", &[self], || self.maximum(0).derived(self, move |g| self.le(0).select(0, g)))
    }

    /// `x * sigmoid(x)`.
    #[track_caller]
    pub fn silu(self) -> Tensor {
        let derivative = |x: Tensor| x.sigmoid() * (1.0 + x * (1.0 - x.sigmoid()));
        composite("silu", &[self], || self.with_derivative(|x| x / (1.0 + (-x).exp()), derivative))
    }

    /// `x` times the standard normal distribution function of `x`.
    #[track_caller]
    pub fn gelu(self) -> Tensor {
        let gelu = |x: Tensor| 0.5 * x * (1.0 + (x * FRAC_1_SQRT_2).erf());
        let derivative =
            |x: Tensor| 0.5 * (1.0 + (x * FRAC_1_SQRT_2).erf() + FRAC_2_PI.sqrt() * x * (-0.5 * x * x).exp());
        composite("gelu", &[self], || self.with_derivative(gelu, derivative))
    }

    /// The approximation of [`gelu`](Tensor::gelu) by a hyperbolic tangent, as in GPT-2.
    #[track_caller]
    pub fn gelu_tanh(self) -> Tensor {
        const CUBIC: f64 = 0.044715;
        // Half of one plus a hyperbolic tangent is the sigmoid of twice its argument, which is quicker.
        let steepness = 2.0 * FRAC_2_PI.sqrt();
        let divisor = move |x: Tensor| 1.0 + (x * (-steepness - steepness * CUBIC * (x * x))).exp();
        let derivative = move |x: Tensor| {
            let (share, inner_derivative) = (1.0 / divisor(x), steepness + 3.0 * steepness * CUBIC * (x * x));
            share + x * share * (1.0 - share) * inner_derivative
        };
        composite("gelu_tanh", &[self], || self.with_derivative(|x| x / divisor(x), derivative))
    }

    /// The exponentials, scaled to add up to 1 along `dim`. A row of only minus infinity gives NaN.
    #[track_caller]
    pub fn softmax(self, dim: isize) -> Tensor {
        let softmax = |x: Tensor| {
            let weights = (x - x.stop_gradient().max(Keep(dim))).exp();
            weights / weights.sum(Keep(dim))
        };
        composite("softmax", &[self], || self.in_full_precision(softmax))
    }

    /// The logarithm of [`softmax`](Tensor::softmax), without its underflow.
    #[track_caller]
    pub fn log_softmax(self, dim: isize) -> Tensor {
        let log_softmax = |x: Tensor| {
            let shifted = x - x.stop_gradient().max(Keep(dim));
            shifted - shifted.exp().sum(Keep(dim)).log()
        };
        composite("log_softmax", &[self], || self.in_full_precision(log_softmax))
    }

    /// `x / sqrt(mean(x²) + eps) * weight` along the last dimension, in this tensor's type.
    #[track_caller]
    pub fn rms_norm(self, weight: Tensor, eps: f64) -> Tensor {
        composite("rms_norm", &[self, weight], || {
            self.check_row(weight)?;
            let (dtype, x) = self.widened()?;
            Ok((x.normalized(false, eps)? * weight.cast(x.dtype())).cast(dtype))
        })
    }

    /// `(x - mean) / sqrt(variance + eps) * weight + bias` along the last dimension, with the biased
    /// variance, in this tensor's type.
    #[track_caller]
    pub fn layer_norm(self, weight: Tensor, bias: Tensor, eps: f64) -> Tensor {
        composite("layer_norm", &[self, weight, bias], || {
            self.check_row(weight)?;
            self.check_row(bias)?;
            let (dtype, x) = self.widened()?;
            Ok((x.normalized(true, eps)? * weight.cast(x.dtype()) + bias.cast(x.dtype())).cast(dtype))
        })
    }

    /// The loss of each row of these logits `[.., classes]` for its class in `targets [..]`, in at least
    /// `f32`. A target equal to `ignore` gives a loss and a gradient of 0, whatever its row holds. Any other
    /// that is no class fails the call.
    ///
    /// The mean over the rows that count is `losses.sum(..) / targets.ne(ignore).sum(..)`.
    #[track_caller]
    pub fn cross_entropy(self, targets: Tensor, ignore: Option<i64>) -> Tensor {
        composite("cross_entropy", &[self, targets], || {
            let (last, classes) = self.locate(-1)?;
            let rows = self.extents_with(last, [])?;
            ensure!(targets.extents()? == rows, "the targets must have the shape {}", show_shape(&rows));
            let targets = targets.indices()?;
            let unless_ignored = |x: Tensor| ignore.map_or(x, |ignore| targets.eq(ignore).select(0, x));
            // Looking the targets up in the list of classes is what reports one out of range.
            let checked = Tensor::arange(Dim::new(classes)?).take(0, unless_ignored(targets));
            let mut logits = self.widened()?.1;
            if let Some(ignore) = ignore {
                // The chain rule would multiply an ignored row's zero by whatever its logits give, such as NaN.
                logits = logits.derived(logits, move |g| targets.eq(ignore).unsqueeze(-1).select(0, g))?;
            }
            let top = logits.stop_gradient().max(-1);
            // A mask leaves each rank with its own classes, where a lookup would gather them.
            let chosen = self.positions(last)?.eq(checked.unsqueeze(-1)).select(logits, 0).sum(-1);
            Ok(unless_ignored((logits - top.unsqueeze(-1)).exp().sum(-1).log() - (chosen - top)))
        })
    }

    /// The float type that results have, and this tensor in at least `f32`.
    fn widened(self) -> Result<(DType, Tensor)> {
        let dtype = floating(self.element()?);
        Ok((dtype, self.cast(dtype.widened())))
    }

    /// Applies `f` in at least `f32`, and rounds only its result.
    fn in_full_precision(self, f: impl FnOnce(Tensor) -> Tensor) -> Result<Tensor> {
        self.widened().map(|(dtype, x)| f(x).cast(dtype))
    }

    /// As [`Tensor::in_full_precision`]. The backward pass computes `derivative` from the input, which is all that is saved.
    fn with_derivative(
        self,
        f: impl FnOnce(Tensor) -> Tensor,
        derivative: impl Fn(Tensor) -> Tensor + 'static,
    ) -> Result<Tensor> {
        self.in_full_precision(f)?
            .derived(self, move |g| (g * derivative(self.cast(g.dtype().widened()))).cast(g.dtype()))
    }

    /// Rows with a mean square of 1. The gradient's reductions are independent, so one pass finds them.
    fn normalized(self, is_centred: bool, eps: f64) -> Result<Tensor> {
        let centred = move |x: Tensor| if is_centred { x - x.mean(Keep(-1)) } else { x };
        let scale = (centred(self).square().mean(Keep(-1)) + eps).rsqrt();
        let y = centred(self) * scale;
        y.derived(self, move |g| (centred(g) - y * (g * y).mean(Keep(-1))) * scale)
    }

    fn check_row(self, parameter: Tensor) -> Result {
        let row = [self.locate(-1)?.1];
        ensure!(parameter.extents()? == row, "the parameters must have the shape {}", show_shape(&row));
        Ok(())
    }
}
