//! A kernel of one's own, with two results and a gradient: rows of length 1. Usage: `custom_kernel [dp=4]`.

use shardstep::{
    DType, Keep, Operation, Shards, Tensor, launch,
    ndarray::{Array2, Axis},
};

/// A warp for each row.
const CUDA: &str = "
__device__ void kernel(Shard<const float, 2> x, Shard<float, 2> units, Shard<float, 1> lengths) {
    const int lane = threadIdx.x % 32, warps = blockDim.x / 32;
    for (long long i = blockIdx.x * warps + threadIdx.x / 32; i < x.size[0]; i += gridDim.x * warps) {
        float sum = 0;
        for (long long j = lane; j < x.size[1]; j += 32) sum += x(i, j) * x(i, j);
        for (int gap = 16; gap > 0; gap /= 2) sum += __shfl_xor_sync(~0u, sum, gap);
        for (long long j = lane; j < x.size[1]; j += 32) units(i, j) = x(i, j) / sqrtf(sum);
        if (lane == 0) lengths(i) = sqrtf(sum);
    }
}";

fn normalise() -> Operation {
    let cpu = |shards: &mut Shards| {
        let x = shards.operand::<f32>(0)?;
        let lengths = x.pow2().sum_axis(Axis(1)).sqrt();
        shards.set_result(0, &(x / lengths.view().insert_axis(Axis(1))))?;
        Ok(shards.set_result(1, &lengths)?)
    };
    // SAFETY: the kernel's loops stay within the sizes.
    let op = unsafe { Operation::kernel("normalise", "ij->ij,i", [DType::F32; 2], CUDA, cpu) };
    op.whole("j").gradient(|_, results, g| {
        let (units, lengths) = (results[0], results[1].unsqueeze(1));
        vec![(g[0] - units * (g[0] * units).sum(Keep(1))) / lengths + units * g[1].unsqueeze(1)]
    })
}

fn main() -> shardstep::Result {
    launch(&std::env::args().nth(1).unwrap_or("dp=4".into()), |job| {
        normalise().check(job, || Tensor::randn([5, 70]))?;
        let x = Array2::from_shape_fn((8, 70), |(i, j)| ((i * 70 + j) as f32).sin());
        let mut step = job.step(|x: Tensor| {
            let [units, lengths] = normalise().results([x.shard(0, "dp")]);
            (units.exp().sum(..) + lengths.sum(..)).grad(&x).square().sum(1)
        });
        job.print(format!("{:.5}", step.run(&x)?.gather::<f32>()?));
        Ok(())
    })
}
