"""Trains a model with shardstep and with transformers from one random start, and compares them as JSON.

transformers also loads the model that shardstep exports, and computes a loss that shardstep reported for it.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from programs import Result, build, run
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, PreTrainedModel

RATE = 3e-4


def loss_of(model: PreTrainedModel, rows: torch.Tensor, dtype: str) -> torch.Tensor:
    rows = rows.to(model.device)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=dtype == "bf16"):
        logits = model(rows[:, :-1]).logits
    return F.cross_entropy(logits.float().flatten(0, 1), rows[:, 1:].flatten())


def load(folder: Path, device: str) -> PreTrainedModel:
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    if any(report.values()):
        raise SystemExit(f"transformers did not load all of {folder}: {report}")
    # This turns dropout off, and leaves gradients on.
    return model.to(device).eval()


def their_losses(model: PreTrainedModel, batches: list[torch.Tensor], dtype: str) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), RATE, betas=(0.9, 0.95), weight_decay=0.1)
    losses = []
    for rows in batches:
        loss = loss_of(model, rows, dtype)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def compare(options: argparse.Namespace, folder: Path) -> Result:
    program = (options.program or build()).resolve()
    flags = [f"--device={options.device}", f"--dtype={options.dtype}", f"--mesh={options.mesh}", "--json"]
    flags += [f"--batch={options.batch}", f"--seq-len={options.seq_len}", "--data", options.text.resolve()]
    start, end, held_out = folder / "start", folder / "end", folder / "validation.jsonl"
    run(
        program,
        "train",
        *flags,
        "--model",
        options.model,
        "--from-scratch",
        "--steps=1",
        "--lr=0",
        "--out",
        start,
    )

    ids = torch.tensor(
        Tokenizer.from_file(str(start / "tokenizer.json")).encode(options.text.read_text()).ids
    )
    rows = ids.unfold(0, options.seq_len + 1, options.seq_len)
    batches = list(rows.split(options.batch))[: options.steps]
    if len(rows) < options.batch * options.steps:
        raise SystemExit(f"{options.text} has only {len(rows)} whole rows")
    held_out.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in batches[0].tolist()))
    flags += [f"--steps={options.steps}", f"--lr={RATE}", "--weight-decay=0.1", "--no-shuffle"]
    flags += ["--validation", held_out]
    lines = run(program, "train", *flags, "--model", start, "--out", end).stdout.splitlines()
    records = [json.loads(line) for line in lines]

    ours = [record["loss"] for record in records]
    theirs = their_losses(load(start, options.device), batches, options.dtype)
    exported = loss_of(load(end, options.device), batches[0], options.dtype).item()
    return {
        "first_loss": [ours[0], theirs[0]],
        "last_loss": [ours[-1], theirs[-1]],
        "largest_difference": max(abs(a - b) for a, b in zip(ours, theirs, strict=True)),
        "exported_loss": [records[-1]["validation_loss"], exported],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a cached model, with a config and a tokenizer")
    parser.add_argument("text", type=Path)
    parser.add_argument("--program", type=Path, help="a shardstep binary (default: build one with cargo)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--dtype", choices=["f32", "bf16"], default="f32")
    parser.add_argument("--mesh", default="fsdp=1")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--seq-len", type=int, default=128)
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(compare(parser.parse_args(), Path(folder))))


if __name__ == "__main__":
    main()
