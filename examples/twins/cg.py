"""Poisson's equation by conjugate gradient. Usage: `torchrun --nproc-per-node 4`."""

import os

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor


def laplacian(u: Tensor) -> Tensor:
    row, column = torch.zeros_like(u[:1]), torch.zeros_like(u[:, :1])
    vertical = torch.cat([row, u[:-1]]) + torch.cat([u[1:], row])
    return 4 * u - vertical - torch.cat([column, u[:, :-1]], 1) - torch.cat([u[:, 1:], column], 1)


def main() -> None:
    mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]) // 2, 2))
    b = distribute_tensor(torch.ones(64, 48, dtype=torch.float64), mesh, [Shard(0), Shard(1)])
    x, residual, direction, error, count = torch.zeros_like(b), b, b, b.square().sum().full_tensor().item(), 0
    while count < 10_000 and error > 1e-12:
        image = laplacian(direction)
        length = error / (direction * image).sum().full_tensor().item()
        x, residual = x + length * direction, residual - length * image
        less = residual.square().sum().full_tensor().item()
        direction, error, count = residual + less / error * direction, less, count + 1
    peak = x.max().full_tensor().item()
    if dist.get_rank() == 0:
        print(f"the peak is {peak:.6f} after {count} steps")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
