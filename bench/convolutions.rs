//! Times convolutions of channels-last images in `bf16`, as a line of JSON for each: `convolutions BATCH LAYER..`.
//!
//! A layer is `SIDE,INPUTS,OUTPUTS,SIZE,STRIDE`. `convolutions.py` runs this beside cuDNN.

use std::time::Instant;

use serde_json::json;
use shardstep::{DType, Job, Tensor, WindowOptions, launch};

/// Each has arrays of its own.
const COPIES: usize = 4;
const CALLS: usize = 4;

/// The median time of the forward pass, or of both gradients.
fn microseconds(job: &Job, batch: usize, layer: [usize; 5], is_backward: bool) -> shardstep::Result<f64> {
    let [side, inputs, outputs, size, stride] = layer;
    let (options, less) = (WindowOptions::new().stride([stride]).padding([size / 2]), side.div_ceil(stride));
    let shapes = [[batch, side, side, inputs], [outputs, size, size, inputs], [batch, less, less, outputs]];
    let new = |_| Vec::from(shapes.map(|shape| Tensor::randn(shape).cast(DType::BF16)));
    let arrays = job.create(|| Vec::from_iter((0..COPIES).map(new))).init(0)?;
    let mut step = job.step(move |copies: &Vec<Vec<Tensor>>| {
        let work = |own: &Vec<Tensor>| {
            let [x, weight] = [own[0], own[1]].map(|part| part.permute([0, 3, 1, 2]));
            let (y, given) = (x.conv2d(weight, &options).permute([0, 2, 3, 1]), own[2]);
            if is_backward {
                y.sum(..).with_gradient([y], move |_| vec![given]).grad(&own[..2].to_vec())
            } else {
                vec![y]
            }
        };
        Vec::from_iter(copies.iter().map(work))
    });
    let mut times = Vec::new();
    for _ in 0..5 {
        step.view(&arrays)?;
        job.wait()?;
        let start = Instant::now();
        (0..CALLS).try_for_each(|_| step.view(&arrays).map(drop))?;
        job.wait()?;
        times.push(start.elapsed().as_secs_f64() * 1e6 / (CALLS * COPIES) as f64);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[2])
}

fn main() -> shardstep::Result {
    launch("tp=1", |job| {
        const USAGE: &str = "usage: convolutions BATCH SIDE,INPUTS,OUTPUTS,SIZE,STRIDE..";
        let batch = std::env::args().nth(1).ok_or(USAGE)?.parse()?;
        for text in std::env::args().skip(2) {
            let layer = text
                .split(',')
                .map(str::parse)
                .collect::<Result<Vec<_>, _>>()?
                .try_into()
                .map_err(|_| USAGE)?;
            let [forward, backward] =
                [false, true].map(|is_backward| microseconds(job, batch, layer, is_backward));
            job.print(json!({"layer": layer, "forward": forward?, "backward": backward?}));
        }
        Ok(())
    })
}
