//! A tensor-parallel MLP. Its four ranks are threads, or processes under `mpirun -np 4`.

use shardstep::{Result, Tensor, Tree, launch, ndarray::Array2};

/// `Mlp` is what a traced function sees, and `Mlp<Array>` holds the real, sharded data.
#[derive(Tree)]
struct Mlp<T = Tensor> {
    up: T,
    down: T,
}

impl Mlp {
    fn new(width: usize, hidden: usize) -> Self {
        Mlp { up: Tensor::randn([width, hidden]) * 0.1, down: Tensor::randn([hidden, width]) * 0.1 }
    }

    fn forward(&self, x: Tensor) -> Tensor {
        x.matmul(self.up).relu().matmul(self.down)
    }
}

fn main() -> Result {
    let x = Array2::from_shape_fn((4, 64), |(row, column)| ((row + column) as f32).sin());
    launch("tp=4", |job| {
        let mlp = job.create(|| Mlp::new(64, 256)).shard("up", 1, "tp").shard("down", 0, "tp").init(42)?;
        let mut forward = job.step(Mlp::forward).names(["mlp", "x"]);
        job.print(forward.plan(&mlp, &x)?);
        let y = forward.run(&mlp, &x)?.gather::<f32>()?;
        job.print(format!("sum of squares: {:.4}", y.pow2().sum()));
        Ok(())
    })
}
