"""A GPT-2 124M training step on one GPU: shardstep and its peers in one run, as a line of JSON for each."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

from peers.shapes import Gpt2
from programs import Result, build, empty_caches, run_peer_script

PEERS = {mode: ["torch_train.py", mode] for mode in ("eager", "compile", "autotune")}
PEERS["jax"] = ["jax_steps.py", "train"]
STEPS = 30
UNTIMED_STEPS = 5
# The peers pad this to a multiple of 64.
VOCAB = 50257


def first_metrics(command: list[str], out: Path) -> list[Result]:
    """The metrics of the first steps of a run, which is then killed so that it saves no model."""
    with subprocess.Popen([*command, "--json", "--out", out], stdout=subprocess.PIPE) as process:
        printed = list(islice(process.stdout or [], STEPS + 1))
        process.kill()
    if len(printed) <= STEPS:
        sys.exit(f"{' '.join(command)} failed")
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()[:STEPS]]


def time_training(program: Path, folder: Path, vocab: int, batch: int, length: int, *more: str) -> Result:
    """Trains the model whose config is in `folder` on full rows of random tokens."""
    ids = random.Random(0).choices(range(vocab), k=batch * length + 1)
    (folder / "data.jsonl").write_text(json.dumps({"input_ids": ids}))
    return time_data(program, folder, batch, length, *more)


def time_data(program: Path, folder: Path, batch: int, length: int, *more: str) -> Result:
    """The same on the rows of the `data.jsonl` in that folder."""
    flags = ["--from-scratch", "--device=cuda", "--dtype=bf16", f"--steps={2 * STEPS}", f"--batch={batch}"]
    flags += [f"--seq-len={length}", "--data", str(folder / "data.jsonl"), *more]
    with tempfile.TemporaryDirectory() as out:
        metrics = first_metrics([str(program), "train", "--model", str(folder), *flags], Path(out))
    seconds = [step["tokens"] / step["tokens_per_second"] for step in metrics]
    timed = metrics[UNTIMED_STEPS:]
    return {
        "step_ms": round(statistics.median(seconds[UNTIMED_STEPS:]) * 1e3, 2),
        "tokens_per_s": round(sum(step["tokens"] for step in timed) / sum(seconds[UNTIMED_STEPS:])),
        "first_step_s": round(seconds[0], 2),
        "peak_gib": round(metrics[-1]["peak_bytes"] / 2**30, 2),
    }


def ours(program: Path, folder: Path, ranks: int, *savings: str) -> Result:
    shape = Gpt2()
    config = {"model_type": "gpt2", "vocab_size": VOCAB, "n_positions": shape.seq}
    config |= {"n_embd": shape.width, "n_head": shape.heads, "n_layer": shape.layers}
    (folder / "config.json").write_text(json.dumps(config))
    flags = [f"--ranks={ranks}", *(f"--{saving}" for saving in savings)]
    figures = time_training(program, folder, VOCAB, shape.batch, shape.seq, *flags)
    return {"work": "train", "peer": "shardstep", "ranks": ranks, "with": savings} | figures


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
