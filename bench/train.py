"""A GPT-2 124M training step on one GPU: shardstep and its peers in one run, as a line of JSON for each."""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path

from peers.shapes import Gpt2
from programs import Result, build, empty_caches, run, run_peer_script

PEERS = {mode: ["torch_train.py", mode] for mode in ("eager", "compile", "autotune")}
PEERS["jax"] = ["jax_steps.py", "train"]
STEPS = 30
UNTIMED_STEPS = 5
# The peers pad this to a multiple of 64.
VOCAB = 50257


def ours(program: Path, folder: Path, ranks: int, *savings: str) -> Result:
    shape = Gpt2()
    config = {"model_type": "gpt2", "vocab_size": VOCAB, "n_positions": shape.seq}
    config |= {"n_embd": shape.width, "n_head": shape.heads, "n_layer": shape.layers}
    (folder / "config.json").write_text(json.dumps(config))
    ids = random.Random(0).choices(range(VOCAB), k=shape.batch * shape.seq + 1)
    (folder / "data.jsonl").write_text(json.dumps({"input_ids": ids}))
    flags = ["--from-scratch", "--device=cuda", "--dtype=bf16", f"--ranks={ranks}", f"--steps={STEPS}"]
    flags += [f"--batch={shape.batch}", f"--seq-len={shape.seq}", "--out", str(folder / "run"), "--overwrite"]
    flags += [f"--{saving}" for saving in savings]
    run(program, "train", "--model", folder, "--data", folder / "data.jsonl", *flags)
    metrics = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    seconds = [step["tokens"] / step["tokens_per_second"] for step in metrics]
    return {
        "work": "train",
        "peer": "shardstep",
        "ranks": ranks,
        "with": savings,
        "step_ms": round(statistics.median(seconds[UNTIMED_STEPS:]) * 1e3, 2),
        "first_step_s": round(seconds[0], 2),
        "peak_gib": round(metrics[-1]["peak_bytes"] / 2**30, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, help="a shardstep binary (default: build one with cargo)")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1], help="thread counts to time")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["compile"])
    parser.add_argument(
        "--also", nargs="*", choices=["offload", "recompute"], default=[], help="time with each"
    )
    options = parser.parse_args()

    program = (options.program or build()).resolve()
    with tempfile.TemporaryDirectory() as folder:
        own = [ours(program, Path(folder), ranks) for ranks in options.ranks]
        own[0]["warm_first_step_s"] = ours(program, Path(folder), options.ranks[0])["first_step_s"]
        own += [ours(program, Path(folder), options.ranks[0], saving) for saving in options.also]
    print(*map(json.dumps, own), sep="\n", flush=True)
    for mode in options.peers:
        peer = json.loads(run_peer_script(*PEERS[mode]).splitlines()[-1])
        print(json.dumps(peer | {"shardstep_speedup": round(peer["step_ms"] / own[0]["step_ms"], 3)}))


if __name__ == "__main__":
    with empty_caches():
        main()
