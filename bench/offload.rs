//! The time and the peak memory of a training step, with and without offload: `offload [LAYERS WIDTH ROWS]`.
//!
//! The model is a stack of linear layers with GELU, in `bf16` and with plain gradient descent.

use std::time::Instant;

use serde_json::json;
use shardstep::{DType, Job, Tensor, Tree, launch};

type Failure = Box<dyn std::error::Error + Send + Sync>;

const ROUNDS: usize = 5;
const STEPS: usize = 4;

#[derive(Tree)]
struct Linear<T = Tensor> {
    weight: T,
    bias: T,
}

fn descend(layers: &mut Vec<Linear>, x: Tensor) -> Tensor {
    let y = layers.iter().fold(x, |x, layer| (x.matmul(layer.weight) + layer.bias).gelu());
    let loss = y.cast(DType::F32).square().mean(..);
    let mut gradients = loss.grad(layers).named_tensors().into_iter();
    *layers =
        layers.map_tensors(|_, old| gradients.next().map_or(old, |(_, gradient)| old - 1e-4 * gradient));
    loss
}

/// The median milliseconds of a step, the peak bytes, and the last loss.
fn measure(
    job: &Job,
    [layers, width, rows]: [usize; 3],
    offload: bool,
) -> Result<(f64, usize, f32), Failure> {
    let random = |rows: usize, scale: f64| (Tensor::randn([rows, width]) * scale).cast(DType::BF16);
    let layer = |_| Linear {
        weight: random(width, (2.0 / width as f64).sqrt()),
        bias: Tensor::zeros([width], DType::BF16),
    };
    let mut model = job.create(|| Vec::from_iter((0..layers).map(layer))).init(0)?;
    let x = job.create(|| random(rows, 1.0)).init(1)?;
    let mut step = if offload { job.step(descend).offload() } else { job.step(descend) };
    let (mut times, mut loss) = (Vec::new(), step.run(&mut model, &x)?.item()?);
    for _ in 0..ROUNDS {
        let start = Instant::now();
        let losses = (0..STEPS).map(|_| step.run(&mut model, &x)).collect::<Result<Vec<_>, _>>()?;
        loss = losses[STEPS - 1].item()?;
        times.push(start.elapsed().as_secs_f64() * 1e3 / STEPS as f64);
    }
    times.sort_by(f64::total_cmp);
    Ok((times[ROUNDS / 2], job.usage().peak_bytes, loss))
}

fn main() -> Result<(), Failure> {
    let given = std::env::args().skip(1).map(|text| text.parse()).collect::<Result<Vec<usize>, _>>()?;
    let sizes = if given.is_empty() { Ok([16, 8192, 32_768]) } else { given.try_into() };
    let sizes = sizes.map_err(|_| "usage: offload [LAYERS WIDTH ROWS]")?;
    // Each runs twice, in turn, as a GPU slows down while it warms up.
    let mut totals = [(0.0, 0); 2];
    for offload in [false, true, true, false] {
        let (ms, peak_bytes, loss) = launch("dp=1", |job| measure(job, sizes, offload))?;
        println!("{}", json!({"offload": offload, "ms": ms, "peak_bytes": peak_bytes, "loss": loss}));
        totals[usize::from(offload)] = (totals[usize::from(offload)].0 + ms, peak_bytes);
    }
    let [plain, offloaded] = totals;
    println!(
        "{}",
        json!({"time_ratio": offloaded.0 / plain.0, "memory_ratio": offloaded.1 as f64 / plain.1 as f64})
    );
    Ok(())
}
