"""Direct preference optimisation of a chat model with LoRA. Usage: `torchrun --nproc-per-node 2`."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = {"role": "user", "content": "Name a colour."}
ANSWERS = ["Blue.", "I would rather not."]


def losses(model: nn.Module, ids: Tensor, targets: Tensor) -> Tensor:
    logits = model(ids[:, :-1]).logits.transpose(1, 2)
    return F.cross_entropy(logits, targets[:, 1:], ignore_index=-1, reduction="none").sum(1)


def main() -> None:
    mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
    base = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "v_proj"]))
    for name, weight in model.named_parameters():
        if "lora_A" in name:
            weight.data = torch.arange(weight.numel()).sin().reshape(weight.shape) * 0.02
    for part in [*base.model.layers, model]:
        fully_shard(part, mesh=mesh)
    adamw = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-4, weight_decay=0)
    chat = AutoTokenizer.from_pretrained(NAME).apply_chat_template
    rows = [chat([QUESTION, {"role": "assistant", "content": answer}]).input_ids for answer in ANSWERS]
    targets = nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, -1)
    ids = targets.clamp(min=0)
    targets[:, : len(chat([QUESTION], add_generation_prompt=True).input_ids)] = -1
    with torch.no_grad():
        reference = losses(model, ids, targets)
    for _ in range(3):
        chosen, rejected = reference - losses(model, ids, targets)
        loss = -F.logsigmoid(0.1 * (chosen - rejected))
        adamw.zero_grad()
        loss.backward()
        adamw.step()
        if dist.get_rank() == 0:
            print(f"loss {loss.item():.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
