//! The learning rate as a function of the step, computed on the device.

use std::f64::consts::PI;

use shardstep::{DType, Tensor};

/// A learning rate that may rise at first, and then fall.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Schedule {
    peak: f64,
    warm_up: u64,
    /// The step at which the fall ends, and the rate there.
    end: Option<(u64, f64)>,
    is_linear: bool,
}

impl Schedule {
    /// The same `rate` throughout.
    pub fn new(rate: f64) -> Self {
        Schedule { peak: rate, warm_up: 0, end: None, is_linear: false }
    }

    /// Update `n` of the first `steps` has `n / steps` of the rate.
    pub fn warm_up(self, steps: u64) -> Self {
        Schedule { warm_up: steps, ..self }
    }

    /// After the warm-up, the rate falls along half a cosine. It is `rate` once `steps` updates have been made in all.
    pub fn cosine(self, steps: u64, rate: f64) -> Self {
        Schedule { end: Some((steps, rate)), is_linear: false, ..self }
    }

    /// As [`Schedule::cosine`], along a straight line.
    pub fn linear(self, steps: u64, rate: f64) -> Self {
        Schedule { is_linear: true, ..self.cosine(steps, rate) }
    }

    /// The `f64` rate of the update that follows `steps` others, such as [`OptimizerState::steps`](crate::OptimizerState).
    pub fn rate(self, steps: Tensor) -> Tensor {
        let (steps, warm_up) = (steps.cast(DType::F64), self.warm_up as f64);
        let rising = self.peak * ((steps + 1.0) / warm_up.max(1.0)).minimum(1.0);
        let Some((end, last)) = self.end else { return rising };
        let progress = ((steps - warm_up) / (end as f64 - warm_up).max(1.0)).minimum(1.0);
        let height = self.peak - last;
        let left = if self.is_linear {
            height * (1.0 - progress)
        } else {
            height * 0.5 * (1.0 + (PI * progress).cos())
        };
        steps.lt(warm_up).select(rising, last + left)
    }
}
