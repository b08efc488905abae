"""A training step of any text model in transformers: f32 weights, bf16 compute, compiled layers and loss.

transformers_train.py DIR BATCH LENGTH    only the config in DIR is read
"""

import importlib
import json
import sys

import torch
import torch.nn.functional as F
from shapes import median_seconds
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM


@torch.compile
def loss_of(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, head).float().flatten(0, 1), targets.flatten())


def main() -> None:
    folder, batch, length = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    config = AutoConfig.from_pretrained(folder).get_text_config()
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()
    if "linear_attention" in getattr(config, "layer_types", ()):
        # In compiled layers, transformers takes its plain form of the delta rule even if it finds fla's.
        kernels = importlib.import_module("fla.ops.gated_delta_rule")
        modeling = vars(sys.modules[type(model).__module__])
        modeling["torch_chunk_gated_delta_rule"] = kernels.chunk_gated_delta_rule
    for layer in model.model.layers:
        layer.compile()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    ids = torch.randint(config.vocab_size, (batch, length + 1), device="cuda")

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            hidden = model.model(ids[:, :-1], use_cache=False).last_hidden_state
            loss = loss_of(hidden, model.lm_head.weight, ids[:, 1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()

    for _ in range(3):
        step()
    result = {
        "step_ms": round(median_seconds(step, 7) * 1e3, 1),
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
