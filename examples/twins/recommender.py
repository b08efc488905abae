"""Matrix factorisation with tables that are split by rows. Usage: `torchrun --nproc-per-node 4`."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

USERS, ITEMS = 1000, 300


def table(rows: int) -> nn.Embedding:
    weight = (torch.arange(rows * 16).square().double().sin() * 0.1).float().reshape(rows, 16)
    return nn.Embedding.from_pretrained(weight, freeze=False)


def main() -> None:
    mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]) // 2, 2), mesh_dim_names=("dp", "mp"))
    tables = nn.ModuleDict({"users": table(USERS), "items_": table(ITEMS)})
    parallelize_module(tables, mesh["mp"], {"*": RowwiseParallel(input_layouts=Replicate())})
    adamw = torch.optim.AdamW(tables.parameters(), 0.01, weight_decay=0)
    for step in range(30):
        draws = ((step * 512 + torch.arange(512)) * 7).chunk(mesh["dp"].size())[mesh["dp"].get_local_rank()]
        liked, other = (tables.items_((draws * 5 + offset) % ITEMS) for offset in (0, 1))
        loss = -F.logsigmoid((tables.users(draws % USERS) * (liked - other)).sum(1)).sum() / 512
        adamw.zero_grad()
        loss.backward()
        loss = loss.detach()
        for total in [loss, *(weight.grad.to_local() for weight in tables.parameters())]:
            dist.all_reduce(total, group=mesh["dp"].get_group())
        adamw.step()
        if step % 10 == 9 and dist.get_rank() == 0:
            print(f"loss {loss.item():.5f}")
    best = (tables.items_.weight.full_tensor() @ tables.users(torch.tensor([0]))[0]).topk(20).indices
    if dist.get_rank() == 0:
        print(f"the first user's items: {best.tolist()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
