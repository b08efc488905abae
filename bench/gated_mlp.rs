//! Times a model that only uses the public API, a stack of gated MLPs at batch 1, on the default device.
//! It prints a line of JSON for each way of storing the weights.

use std::time::Instant;

use shardstep::{DType, Job, Result, Tensor, Tree, launch};

const LAYERS: usize = 24;
const WIDTH: usize = 2048;
const HIDDEN: usize = 8192;
const DTYPE: DType = DType::BF16;
const STEPS: usize = 100;
const RUNS: usize = 5;

#[derive(Tree)]
struct Linear<T = Tensor> {
    weight: T,
    /// Whether the weight is `[inputs, outputs]`, or else `[outputs, inputs]`.
    inputs_first: bool,
}

impl Linear {
    fn new(inputs: usize, outputs: usize, inputs_first: bool) -> Self {
        let shape = if inputs_first { [inputs, outputs] } else { [outputs, inputs] };
        Linear { weight: (Tensor::randn(shape) * 0.02).cast(DTYPE), inputs_first }
    }

    fn forward(&self, x: Tensor) -> Tensor {
        x.matmul(if self.inputs_first { self.weight } else { self.weight.transpose(0, 1) })
    }
}

#[derive(Tree)]
struct Layer<T = Tensor> {
    gain: T,
    bias: T,
    gate: Linear<T>,
    up: Linear<T>,
    down: Linear<T>,
}

impl Layer {
    fn new(inputs_first: bool) -> Self {
        Layer {
            gain: Tensor::ones([WIDTH], DTYPE),
            bias: Tensor::zeros([WIDTH], DTYPE),
            gate: Linear::new(WIDTH, HIDDEN, inputs_first),
            up: Linear::new(WIDTH, HIDDEN, inputs_first),
            down: Linear::new(HIDDEN, WIDTH, inputs_first),
        }
    }

    fn forward(&self, x: Tensor) -> Tensor {
        let normed = x.layer_norm(self.gain, self.bias, 1e-5);
        x + self.down.forward(self.gate.forward(normed).gelu() * self.up.forward(normed))
    }
}

/// The median time of a step, in seconds.
fn measure(job: &Job, inputs_first: bool) -> Result<f64> {
    let layers = job.create(|| Vec::from_iter((0..LAYERS).map(|_| Layer::new(inputs_first)))).init(0)?;
    let x = job.create(|| Tensor::randn([1, WIDTH]).cast(DTYPE)).init(1)?;
    let mut step =
        job.step(|layers: &Vec<Layer>, x: &Tensor| layers.iter().fold(*x, |x, layer| layer.forward(x)));
    step.view(&layers, &x)?;
    let mut times = Vec::new();
    for _ in 0..RUNS {
        job.wait()?;
        let start = Instant::now();
        (0..STEPS).try_for_each(|_| step.view(&layers, &x).map(drop))?;
        job.wait()?;
        times.push(start.elapsed().as_secs_f64() / STEPS as f64);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[RUNS / 2])
}

fn main() -> Result {
    let bytes = LAYERS * 3 * WIDTH * HIDDEN * DTYPE.bytes();
    launch("tp=1", |job| {
        for (weights, inputs_first) in [("[outputs, inputs]", false), ("[inputs, outputs]", true)] {
            let speed = (bytes as f64 / measure(job, inputs_first)? / 1e9).round();
            let device = job.device().to_string();
            job.print(serde_json::json!({"device": device, "weights": weights, "gb_per_s": speed}));
        }
        Ok(())
    })
}
