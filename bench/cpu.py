"""SmolLM2-135M decode and a GPT-2 124M training step on the CPU, beside PyTorch on the same cores."""

import argparse
import json
import random
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from peers.shapes import Cpu
from programs import ROOT, Result, build, run

WORKS = ["decode-f32", "decode-bf16", "train"]
RUNS = 5
# With these, glibc keeps freed memory, which spares PyTorch's training step its page faults.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}


def token_ids(count: int) -> list[int]:
    return random.Random(0).choices(range(49152), k=count)


def decode(program: Path, dtype: str) -> float:
    flags = [
        "--device=cpu",
        f"--dtype={dtype}",
        "--ignore-eos",
        "--stats",
        f"--max-new-tokens={Cpu.new_tokens}",
    ]
    flags += [
        "--model=HuggingFaceTB/SmolLM2-135M",
        f"--prompt-ids={','.join(map(str, token_ids(Cpu.prompt_len)))}",
    ]
    stats = [json.loads(run(program, "generate", *flags).stderr.splitlines()[-1]) for _ in range(RUNS)]
    return statistics.median(one["decode_tokens_per_second"] for one in stats)


def train(program: Path) -> float:
    flags = ["--device=cpu", "--dtype=f32", "--model=openai-community/gpt2", f"--steps={RUNS + 1}"]
    flags += ["--weight-decay=0.1"]
    with tempfile.TemporaryDirectory() as folder:
        data, out = Path(folder) / "data.jsonl", Path(folder) / "run"
        data.write_text(json.dumps({"input_ids": token_ids(Cpu.batch * Cpu.seq + 1)}))
        run(
            program,
            "train",
            *flags,
            f"--batch={Cpu.batch}",
            f"--seq-len={Cpu.seq}",
            "--data",
            data,
            "--out",
            out,
        )
        metrics = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return statistics.median(step["tokens_per_second"] for step in metrics[1:])


def peer(work: str) -> float:
    """PyTorch's tokens per second. Training takes the faster of its two settings of the allocator."""
    settings = [{}, KEEP_MEMORY] if work == "train" else [{}]
    outputs = [
        run(sys.executable, ROOT / "bench/peers/torch_cpu.py", work, env=env).stdout for env in settings
    ]
    return max(json.loads(output.splitlines()[-1])["tokens_per_s"] for output in outputs)


def compare(program: Path, work: str, rounds: int) -> Result:
    """The two take turns, as the speed of a shared host drifts. The speedup is the median of the rounds'."""
    own = (
        partial(train, program) if work == "train" else partial(decode, program, work.removeprefix("decode-"))
    )
    pairs = [(own(), peer(work)) for _ in range(rounds)]
    return {
        "work": f"cpu-{work}",
        "shardstep_tokens_per_s": [round(ours, 1) for ours, _ in pairs],
        "torch_eager_tokens_per_s": [round(theirs, 1) for _, theirs in pairs],
        "shardstep_speedup": round(statistics.median(ours / theirs for ours, theirs in pairs), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, help="a shardstep binary (default: build one with cargo)")
    parser.add_argument("--works", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    program = (options.program or build("hub")).resolve()
    for work in options.works:
        print(json.dumps(compare(program, work, options.rounds)), flush=True)


if __name__ == "__main__":
    main()
