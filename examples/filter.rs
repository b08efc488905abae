//! Filters split rows by a mask, multiplies and reduces. One graph serves every number of rows that pass.

use shardstep::{Result, Tensor, launch};

/// How many rows begin below `limit`, and the mean square of their products with `weight`.
fn energy(rows: &Tensor, weight: &Tensor, limit: Tensor) -> (Tensor, Tensor) {
    let mask = rows.narrow(1, 0, 1).squeeze(1).lt(limit);
    (mask.sum(..), rows.filter(0, mask, None).matmul(*weight).square().mean(..))
}

fn main() -> Result {
    launch("dp=2", |job| {
        let rows = job.create(|| Tensor::uniform([4096, 64])).shard("*", 0, "dp").init(0)?;
        let weight = job.create(|| Tensor::randn([64, 32])).init(1)?;
        let (mut step, before) = (job.step(energy), job.usage().compiles);
        for limit in [0.0f32, 0.01, 0.5, 1.0] {
            let (count, energy) = step.run(&rows, &weight, limit)?;
            job.print(format!("{} rows have the energy {:.3}", count.item::<i64>()?, energy.item::<f32>()?));
        }
        job.print(format!("compiled {} time", job.usage().compiles - before));
        Ok(())
    })
}
