"""Sentence embeddings from all-MiniLM-L6-v2, for a padded batch. Usage: `torchrun --nproc-per-node 4`."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A cat sleeps.", "The kitten is having a long nap on the sofa.", "Rates rose."]


class Output(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.dense = nn.Linear(inputs, 384)
        self.LayerNorm = nn.LayerNorm(384, eps=1e-12)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.LayerNorm(residual + self.dense(x))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        projections = nn.ModuleDict({name: nn.Linear(384, 384) for name in ("query", "key", "value")})
        self.attention = nn.ModuleDict({"self": projections, "output": Output(384)})
        self.intermediate = nn.ModuleDict({"dense": nn.Linear(384, 1536)})
        self.output = Output(1536)

    def forward(self, x: Tensor, is_real: Tensor) -> Tensor:
        q, k, v = (
            linear(x).unflatten(2, (-1, 32)).transpose(1, 2) for linear in self.attention.self.values()
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_real[:, None, None])
        x = self.attention.output(mixed.transpose(1, 2).flatten(2), x)
        return self.output(F.gelu(self.intermediate.dense(x)), x)


class Bert(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embeddings = nn.Module()
        self.embeddings.word_embeddings = nn.Embedding(30522, 384)
        self.embeddings.position_embeddings = nn.Embedding(512, 384)
        self.embeddings.token_type_embeddings = nn.Embedding(2, 384)
        self.embeddings.LayerNorm = nn.LayerNorm(384, eps=1e-12)
        self.encoder = nn.ModuleDict({"layer": nn.ModuleList(Layer() for _ in range(6))})

    def forward(self, ids: Tensor, is_real: Tensor) -> Tensor:
        tables, at = self.embeddings, torch.arange(ids.shape[1])
        x = (
            tables.word_embeddings(ids)
            + tables.position_embeddings(at)
            + tables.token_type_embeddings(at * 0)
        )
        x = tables.LayerNorm(x)
        for layer in self.encoder.layer:
            x = layer(x, is_real)
        return F.normalize((x * is_real[..., None]).sum(1))


@torch.no_grad()
def main() -> None:
    mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]) // 2, 2), mesh_dim_names=("dp", "tp"))
    bert, stored = Bert(), load_file(hf_hub_download(NAME, "model.safetensors"))
    bert.load_state_dict({name: stored[name] for name in bert.state_dict()})
    plan = {
        "attention.self.*": ColwiseParallel(),
        "attention.output.dense": RowwiseParallel(),
        "intermediate.dense": ColwiseParallel(),
        "output.dense": RowwiseParallel(),
    }
    for layer in bert.encoder.layer:
        parallelize_module(layer, mesh["tp"], plan)
    batch = AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt")
    ids, mask = (
        distribute_tensor(x, mesh["dp"], [Shard(0)]) for x in (batch.input_ids, batch.attention_mask)
    )
    own = bert(ids.to_local(), mask.to_local().bool())
    units = DTensor.from_local(own, mesh["dp"], [Shard(0)], shape=(3, 384), stride=(384, 1)).full_tensor()
    if dist.get_rank() == 0:
        print((units @ units.T).tolist())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
