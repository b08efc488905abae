"""A kernel of one's own, with two results and a gradient. Usage: `torchrun --nproc-per-node 4`."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import register_sharding

CUDA = """
extern "C" __global__ void kernel(const float* x, float* units, float* lengths, int width) {
    const long long start = (long long)blockIdx.x * width;
    float sum = 0;
    for (int j = threadIdx.x; j < width; j += 32) sum += x[start + j] * x[start + j];
    for (int gap = 16; gap > 0; gap /= 2) sum += __shfl_xor_sync(~0u, sum, gap);
    for (int j = threadIdx.x; j < width; j += 32) units[start + j] = x[start + j] / sqrtf(sum);
    if (threadIdx.x == 0) lengths[blockIdx.x] = sqrtf(sum);
}"""


@torch.library.custom_op("own::normalise", mutates_args=())
def normalise(x: Tensor) -> tuple[Tensor, Tensor]:
    if not x.is_cuda:
        return x / x.norm(dim=1, keepdim=True), x.norm(dim=1)
    x, units, lengths = x.contiguous(), x.new_empty(x.shape), x.new_empty(len(x))
    torch.cuda._compile_kernel(CUDA, "kernel")((len(x), 1, 1), (32, 1, 1), [x, units, lengths, x.shape[1]])
    return units, lengths


def gradient(context: Any, of_units: Tensor, of_lengths: Tensor) -> Tensor:
    units, lengths = context.saved_tensors
    along = (of_units * units).sum(1, keepdim=True)
    return (of_units - units * along) / lengths[:, None] + units * of_lengths[:, None]


def main() -> None:
    normalise.register_fake(lambda x: (torch.empty_like(x), x.new_empty(len(x))))
    normalise.register_autograd(
        gradient, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*output)
    )
    register_sharding(torch.ops.own.normalise.default)(
        lambda x: [([p, p], [p]) for p in (Shard(0), Replicate())]
    )
    torch.library.opcheck(normalise, (torch.randn(5, 70, requires_grad=True),))
    mesh = init_device_mesh("cuda" if torch.cuda.is_available() else "cpu", (int(os.environ["WORLD_SIZE"]),))
    x = distribute_tensor(torch.arange(8 * 70).sin().reshape(8, 70), mesh, [Shard(0)]).requires_grad_()
    units, lengths = normalise(x)
    (units.exp().sum() + lengths.sum()).backward()
    squares = x.grad.square().sum(1).full_tensor()
    if dist.get_rank() == 0:
        print(squares.tolist())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
