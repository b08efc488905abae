//! Steps whose work depends on the data, as a line of JSON for each: a layer of experts with the shape that
//! `peers/torch_moe.py` has, and a product of filtered rows. `moe.py` runs this beside that peer.

use std::time::Instant;

use serde_json::json;
use shardstep::{DType, Job, Result, Tensor, Tree, launch};

const DTYPE: DType = DType::BF16;
const WIDTH: usize = 2048;
const HIDDEN: usize = 768;
const EXPERTS: usize = 128;
const CHOSEN: usize = 8;
/// Several inputs in turn, so that the chosen experts do not stay in the cache.
const INPUTS: usize = 8;
const FILTERED_ROWS: usize = 1 << 18;
const CALLS: usize = 5;
const RUNS: usize = 5;

#[derive(Tree)]
struct Layer<T = Tensor> {
    router: T,
    gate_up: T,
    down: T,
}

fn random(shape: &[usize], scale: f64) -> Tensor {
    (Tensor::randn(shape) * scale).cast(DTYPE)
}

impl Layer {
    fn new() -> Self {
        Layer {
            router: random(&[EXPERTS, WIDTH], 0.02),
            gate_up: random(&[EXPERTS, 2 * HIDDEN, WIDTH], 0.02),
            down: random(&[EXPERTS, WIDTH, HIDDEN], 0.02),
        }
    }

    fn forward(&self, x: Tensor) -> Tensor {
        let (scores, choices) = Tensor::einsum("tw,ew->te", x, self.router).topk(CHOSEN, -1);
        let shares = scores.cast(DType::F32).softmax(-1).unsqueeze(-1);
        let groups = choices.reshape([x.dim(0) * CHOSEN]).group_by(EXPERTS);
        let both = x.take(0, groups.order() / CHOSEN).grouped_matmul(self.gate_up.transpose(1, 2), &groups);
        let hidden = both.narrow(1, 0, HIDDEN).silu() * both.narrow(1, HIDDEN, HIDDEN);
        let answers = hidden.grouped_matmul(self.down.transpose(1, 2), &groups);
        (answers.take(0, groups.places().reshape(choices.shape())) * shares).sum(1).cast(DTYPE)
    }
}

/// The median time of `call`, in microseconds.
fn measure(job: &Job, mut call: impl FnMut() -> Result) -> Result<f64> {
    call()?;
    let mut times = Vec::new();
    for _ in 0..RUNS {
        job.wait()?;
        let start = Instant::now();
        (0..CALLS).try_for_each(|_| call())?;
        job.wait()?;
        times.push(start.elapsed().as_secs_f64() * 1e6 / CALLS as f64);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[RUNS / 2])
}

fn experts(job: &Job) -> Result {
    let layer = job.create(Layer::new).init(0)?;
    for tokens in [1, 64, 4096] {
        let inputs =
            job.create(|| Vec::from_iter((0..INPUTS).map(|_| random(&[tokens, WIDTH], 1.0)))).init(1)?;
        let mut step = job.step(|layer: &Layer, inputs: &Vec<Tensor>| {
            // Each input waits for the layer before it, as in a model. Otherwise their small kernels would be joined.
            let next = |last: &mut Option<Tensor>, &x: &Tensor| {
                Some(*last.insert(layer.forward(last.map_or(x, |last| x + last * 1e-3))))
            };
            inputs.iter().scan(None, next).last()
        });
        let time = measure(job, || step.view(&layer, &inputs).map(drop))? / INPUTS as f64;
        job.print(json!({"work": format!("moe-{tokens}"), "peer": "shardstep", "layer_us": time}));
    }
    Ok(())
}

fn filter(job: &Job) -> Result {
    let inputs = || (random(&[FILTERED_ROWS, WIDTH / 2], 1.0), random(&[WIDTH / 2, WIDTH / 2], 0.02));
    let (inputs, keys) =
        (job.create(inputs).init(2)?, job.create(|| Tensor::uniform([FILTERED_ROWS])).init(3)?);
    let mut step = job.step(|(rows, weight): &(Tensor, Tensor), keys: &Tensor, share: Tensor| {
        rows.filter(0, keys.lt(share), None).matmul(*weight).square().mean(..)
    });
    let mut time = |share: f32| measure(job, || step.view(&inputs, &keys, share).map(drop));
    let (whole, part) = (time(1.0)?, time(1.0 / 16.0)?);
    job.print(json!({"work": "filter", "all_us": whole, "sixteenth_us": part, "ratio": part / whole}));
    Ok(())
}

fn main() -> Result {
    launch("tp=1", |job| Ok(experts(job).and_then(|()| filter(job))?))
}
