"""SmolLM2-135M decode and a GPT-2 124M training step on the CPU, beside PyTorch on the same cores."""

import argparse
import json
import os
import random
import statistics
import tempfile
from pathlib import Path

from programs import Result, build, run, run_peer_script

# The work of peers/torch_cpu.py.
PROMPT_LEN, NEW_TOKENS = 32, 64
BATCH, SEQ = 2, 128
RUNS = 5
# With these, glibc keeps freed memory, which spares PyTorch's training step its page faults.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}


def token_ids(count: int) -> list[int]:
    return random.Random(0).choices(range(49152), k=count)


def decode(program: Path, dtype: str) -> float:
    flags = ["--device=cpu", f"--dtype={dtype}", "--ignore-eos", "--stats", f"--max-new-tokens={NEW_TOKENS}"]
    flags += [
        "--model=HuggingFaceTB/SmolLM2-135M",
        f"--prompt-ids={','.join(map(str, token_ids(PROMPT_LEN)))}",
    ]
    stats = [json.loads(run(program, "generate", *flags).stderr.splitlines()[-1]) for _ in range(RUNS)]
    return statistics.median(one["decode_tokens_per_second"] for one in stats)


def train(program: Path) -> float:
    flags = ["--device=cpu", "--dtype=f32", "--model=openai-community/gpt2", f"--steps={RUNS + 1}"]
    with tempfile.TemporaryDirectory() as folder:
        data, out = Path(folder) / "data.jsonl", Path(folder) / "run"
        data.write_text(json.dumps({"input_ids": token_ids(BATCH * SEQ + 1)}))
        run(program, "train", *flags, f"--batch={BATCH}", f"--seq-len={SEQ}", "--data", data, "--out", out)
        metrics = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return statistics.median(step["tokens_per_second"] for step in metrics[1:])


def peer(work: str) -> Result:
    return json.loads(run_peer_script("torch_cpu.py", work).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, help="a shardstep binary (default: build one with cargo)")
    program = (parser.parse_args().program or build("hub")).resolve()
    for work in ("decode-f32", "decode-bf16", "train"):
        own = train(program) if work == "train" else decode(program, work.removeprefix("decode-"))
        print(json.dumps({"work": f"cpu-{work}", "peer": "shardstep", "tokens_per_s": round(own, 1)}))
        results = [peer(work)]
        if work == "train":
            os.environ.update(KEEP_MEMORY)
            results.append(peer(work))
        best = max(results, key=lambda result: result["tokens_per_s"])
        print(json.dumps(best | {"shardstep_speedup": round(own / best["tokens_per_s"], 3)}), flush=True)


if __name__ == "__main__":
    main()
