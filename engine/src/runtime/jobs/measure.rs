//! Timing all-reduces along each axis of a running job.

use std::time::{Duration, Instant};

use super::{
    job::Job,
    links::{BANDWIDTHS, Links},
};
use crate::{
    dtype::DType,
    error::{Error, Result},
    trace::{
        handle::Tensor,
        placement::{Placement, Reduce},
    },
};

/// The elements of a message whose time is all latency, and of one whose time is nearly all bytes.
const ELEMENTS: [usize; 2] = [256, 4 << 20];
/// The all-reduces in one call, which spread the call's own cost.
const CHAIN: [u32; 2] = [16, 2];
const RUNS: usize = 5;

impl Job {
    /// Times the connections along each axis that has several ranks. All ranks call this together, and get
    /// the first rank's figures.
    pub fn measure_links(&self) -> Result<Links> {
        let mut links = Links::new();
        for (axis, ranks) in self.axes().into_iter().filter(|(_, ranks)| *ranks > 1) {
            let (small, large) = (self.time_all_reduce(&axis, 0)?, self.time_all_reduce(&axis, 1)?);
            let sent = (2 * (ranks - 1) * (ELEMENTS[1] - ELEMENTS[0]) * size_of::<f32>() / ranks) as f64;
            // A slow start can hide all the time that the bytes take.
            let rate = sent / large.saturating_sub(small).max(large / 10).as_secs_f64();
            links = links.axis(&axis, small, rate.clamp(*BANDWIDTHS.start(), *BANDWIDTHS.end()));
        }
        Links::parse(&self.on_first_rank(|| Ok::<_, Error>(links.to_json()))?)
    }

    fn time_all_reduce(&self, axis: &str, kind: usize) -> Result<Duration> {
        let (axis, elements, chain) = (axis.to_owned(), ELEMENTS[kind], CHAIN[kind]);
        let zeros = self.create(|| Tensor::zeros([elements], DType::F32)).init(0)?;
        let mut step = self.step(move |x: &Tensor| {
            let sum = (0..chain).fold(x.local(Placement::new()), |x, _| x.all_reduce(Reduce::Sum, &axis));
            sum.global([elements], Placement::new())
        });
        let mut times = Vec::new();
        for _ in 0..=RUNS {
            let start = Instant::now();
            step.view(&zeros)?;
            self.wait()?;
            times.push(start.elapsed() / chain);
        }
        // The first call compiles.
        times[1..].sort();
        Ok(times[1 + RUNS / 2])
    }
}
