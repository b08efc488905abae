//! Poisson's equation by conjugate gradient, to convergence in one call. Usage: `cg [rows=2,cols=2]`.

use shardstep::{DType, Tensor, launch, while_loop};

fn laplacian(u: Tensor) -> Tensor {
    4.0 * u - u.shift(0, 1) - u.shift(0, -1) - u.shift(1, 1) - u.shift(1, -1)
}

fn solve(b: Tensor) -> (Tensor, Tensor) {
    let iterate = |(x, residual, direction, error, count): (Tensor, Tensor, Tensor, Tensor, Tensor)| {
        let image = laplacian(direction);
        let length = error / (direction * image).sum(..);
        let residual = residual - length * image;
        let less = residual.square().sum(..);
        (x + length * direction, residual, residual + less / error * direction, less, count + 1)
    };
    let first = (b.zeros_like(), b, b, b.square().sum(..), Tensor::zeros((), DType::I64));
    let (x, .., count) = while_loop(10_000, first, |now| now.3.gt(1e-12), iterate);
    (x.max(..), count)
}

fn main() -> shardstep::Result {
    launch(&std::env::args().nth(1).unwrap_or("rows=*,cols=2".into()), |job| {
        let b = job.create(|| Tensor::ones([64, 48], DType::F64));
        let (peak, count) = job.step(solve).run(&b.shard("*", 0, "rows").shard("*", 1, "cols").init(0)?)?;
        job.print(format!("the peak is {:.6} after {} steps", peak.item::<f64>()?, count.item::<i64>()?));
        Ok(())
    })
}
