"""Fine-tuning on one GPU, as JSON: LoRA beside compiled PyTorch, and uneven rows beside full ones."""

import argparse
import json
import random
import tempfile
from pathlib import Path

from peers.family import Shape
from programs import Result, build, run_peer_script
from train import time_data, time_training

LORA = "--lora-rank=16"
# Uneven rows are a quarter as long as full ones on average, so a batch has four times as many.
SHORTER = 4
ROWS = 1000


def lora(program: Path, folder: Path, name: str, batch: int, length: int, alone: bool) -> Result:
    own = time_training(program, folder, Shape.of(name).vocab, batch, length, LORA)
    if alone:
        return {"shardstep": own}
    peer = json.loads(run_peer_script("torch_family.py", "lora", name, f"{batch}x{length}"))
    speedup, memory = peer["step_ms"] / own["step_ms"], own["peak_gib"] / peer["peak_gib"]
    return {"shardstep": own, "torch": peer, "speedup": round(speedup, 3), "memory": round(memory, 3)}


def uneven(program: Path, folder: Path, name: str, batch: int, length: int, *flags: str) -> Result:
    """The lengths are exponential, from 2 tokens to a full row."""
    vocab, numbers = Shape.of(name).vocab, random.Random(0)
    full = time_training(program, folder, vocab, batch, length, *flags)
    lengths = [min(2 + int(numbers.expovariate(SHORTER / length)), length + 1) for _ in range(ROWS)]
    rows = [json.dumps({"input_ids": numbers.choices(range(vocab), k=count)}) for count in lengths]
    (folder / "data.jsonl").write_text("\n".join(rows))
    own = time_data(program, folder, SHORTER * batch, length, *flags)
    packed = time_data(program, folder, batch, length, "--pack", *flags)
    shares = [round(each["tokens_per_s"] / full["tokens_per_s"], 3) for each in (own, packed)]
    return {"full": full, "uneven": own, "packed": packed, "shares": shares}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["lora", "uneven", "uneven-lora"])
    parser.add_argument("shape", help="a name in peers/family.py, or its fields as JSON")
    parser.add_argument("case", metavar="BATCHxLENGTH")
    parser.add_argument("--program", type=Path, help="a shardstep binary (default: build one with cargo)")
    parser.add_argument("--alone", action="store_true", help="leave PyTorch out")
    options = parser.parse_args()

    program, (batch, length) = (options.program or build()).resolve(), map(int, options.case.split("x"))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(Shape.of(options.shape).config()))
        if options.work == "lora":
            result = lora(program, folder, options.shape, batch, length, options.alone)
        else:
            flags = [LORA] if options.work == "uneven-lora" else []
            result = uneven(program, folder, options.shape, batch, length, *flags)
    print(json.dumps({"work": f"{options.work} {options.shape} {options.case}"} | result), flush=True)


if __name__ == "__main__":
    main()
