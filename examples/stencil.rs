//! Jacobi relaxation of a field in `f64`, on a mesh of four ranks that exchange only the edges of their tiles.

use shardstep::{DType, Result, Tensor, launch};

const SIDE: usize = 48;

fn relax(u: &mut Tensor, sweeps: usize) -> Tensor {
    let old = *u;
    for _ in 0..sweeps {
        *u = 0.25 * (u.shift(0, 1) + u.shift(0, -1) + u.shift(1, 1) + u.shift(1, -1));
    }
    (*u - old).abs().max(..)
}

fn main() -> Result {
    launch("rows=2,cols=2", |job| {
        let field = job.create(|| Tensor::randn([SIDE, SIDE]).cast(DType::F64));
        let mut u = field.shard("*", 0, "rows").shard("*", 1, "cols").init(0)?;
        let mut step = job.step(relax).names(["u", "sweeps"]);
        job.print(step.plan(&mut u, 1)?);
        let mut sweeps = 8;
        while step.view(&mut u, 8)?.item::<f64>()? > 1e-3 {
            sweeps += 8;
        }
        job.print(format!("after {sweeps} sweeps, the field sums to {:.6}", u.gather::<f64>()?.sum()));
        Ok(())
    })
}
