//! Trains an MLP whose weights, gradients and optimizer state are split over four ranks.
//!
//! Usage: `train FOLDER [STEPS]`. It writes checkpoints to the folder, and goes on from the latest one there.

use std::{env, path::Path};

use shardstep::{Optimizer, OptimizerState, Result, Schedule, Tensor, Tree, launch, ndarray::Array2};

const SAVE_EVERY: usize = 50;

#[derive(Tree)]
struct Mlp<T = Tensor> {
    up: T,
    bias: T,
    down: T,
}

impl Mlp {
    fn new() -> Self {
        let (up, down) = (Tensor::randn([8, 64]) * 0.3, Tensor::randn([64, 1]) * 0.1);
        Mlp { up, bias: Tensor::randn([64]) * 0.1, down }
    }

    fn forward(&self, x: Tensor) -> Tensor {
        (x.matmul(self.up) + self.bias).gelu().matmul(self.down)
    }
}

/// One update towards the length of each row of `x`.
fn train((mlp, optimizer): &mut (Mlp, OptimizerState<Mlp>), x: Tensor) -> Result<Tensor> {
    let x = x.keep_sharded(0, "fsdp");
    let loss = (mlp.forward(x).squeeze(1) - x.square().sum(1).sqrt()).square().mean(..);
    let rate = Schedule::new(0.02).warm_up(10).cosine(200, 0.0).rate(optimizer.steps);
    optimizer.update(mlp, &loss.grad(mlp), rate)?;
    Ok(loss)
}

/// A function of the step alone, so that a run that is resumed sees the same data.
fn batch(step: usize) -> Array2<f32> {
    Array2::from_shape_fn((32, 8), |(row, column)| {
        ((step * 32 + row) as f32 * (column as f32 + 1.5).sqrt()).sin()
    })
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = env::args().nth(1).ok_or("usage: train FOLDER [STEPS]")?;
    let steps = env::args().nth(2).map_or(Ok(200), |steps| steps.parse())?;
    let checkpoint = |step: usize| Path::new(&folder).join(format!("step-{step}"));
    Ok(launch("fsdp=4", |job| {
        let mlp = job.create(Mlp::new).shard("*", 0, "fsdp").init(42)?;
        let adamw = Optimizer::adamw(0.9, 0.95, 1e-8).weight_decay(0.01).no_decay("bias").clip(1.0);
        let optimizer = job.step(move |mlp: &Mlp| adamw.start(mlp)).run(&mlp)?;
        let mut state = (mlp, optimizer);

        let saved = (1..=steps).rfind(|&step| checkpoint(step).exists());
        if let Some(step) = saved {
            job.restore(checkpoint(step), &mut state)?;
        }
        let mut train = job.step(train);
        for step in saved.unwrap_or(0) + 1..=steps {
            let loss = train.run(&mut state, &batch(step))?;
            if step % SAVE_EVERY == 0 {
                job.checkpoint(checkpoint(step), &state, "")?;
                job.print(format!("step {step}: loss {}", loss.item::<f32>()?));
            }
        }
        Ok(())
    })?)
}
