"""Llama 3.2 1B decode on one GPU: shardstep and its peers in one run, as a line of JSON for each."""

import argparse
import json
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from peers.shapes import Llama
from programs import DECODE_PEERS, ROOT, Result, build, empty_caches, run, run_peer_script

RUNS = 5
# The prompt gives one token, and the step that compiles gives another. Neither is timed.
UNTIMED_TOKENS = 2


def lockstep_seconds(command: list[object], ranks: int) -> float:
    """The median time of the ranks' agreement on a decode step, on the rank that came last."""
    with tempfile.NamedTemporaryFile() as file:
        run(*command, "--trace", file.name)
        events = json.load(file)["traceEvents"]
    spans = [[e["dur"] for e in events if (e["name"], e["pid"]) == ("agree", rank)] for rank in range(ranks)]
    return statistics.median(list(map(min, zip(*spans, strict=True)))[-Llama.new_tokens :]) / 1e6


def ours(program: Path, checkpoint: Path, ranks: int) -> Result:
    prompt = json.loads((checkpoint / "expected.json").read_text())[0]["prompt_ids"]
    flags = ["--device=cuda", "--dtype=bf16", f"--ranks={ranks}", "--ignore-eos", "--stats"]
    flags += [f"--prompt-ids={','.join(map(str, prompt))}"]
    flags += [f"--max-new-tokens={Llama.new_tokens + UNTIMED_TOKENS}"]
    command: list[object] = [program, "generate", "--model", checkpoint, *flags]
    outputs = [run(*command).stderr for _ in range(RUNS)]
    stats = [json.loads(output.splitlines()[-1]) for output in outputs]
    speeds = [one["decode_tokens_per_second"] for one in stats]
    needed = stats[0]["weight_bytes"] + stats[0]["cache_bytes"]
    return {
        "work": "decode",
        "peer": "shardstep",
        "ranks": ranks,
        "tokens_per_s": round(statistics.median(speeds), 1),
        "range": [round(min(speeds), 1), round(max(speeds), 1)],
        "first_step_s": round(stats[0]["first_step_seconds"], 3),
        "warm_first_step_s": round(stats[1]["first_step_seconds"], 3),
        "memory_over_weights_and_cache": round(stats[0]["peak_bytes"] / needed, 3),
        "lockstep_share": round(lockstep_seconds(command, ranks) * statistics.median(speeds), 4),
    }


def compare(program: Path, checkpoint: Path, ranks: list[int], peers: list[str]) -> Iterator[Result]:
    """Our results, and then each peer's, with the speed of our first result as a multiple of it."""
    own = [ours(program, checkpoint, count) for count in ranks]
    yield from own
    for name in peers:
        peer = json.loads(run_peer_script(*DECODE_PEERS[name], "decode").splitlines()[-1])
        yield peer | {"shardstep_speedup": round(own[0]["tokens_per_s"] / peer["tokens_per_s"], 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, help="a shardstep binary (default: build one with cargo)")
    parser.add_argument("--checkpoint", type=Path, default=ROOT / "dist/checkpoints/llama-1b")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1], help="thread counts to time")
    parser.add_argument("--peers", nargs="*", choices=DECODE_PEERS, default=list(DECODE_PEERS))
    options = parser.parse_args()

    program = (options.program or build()).resolve()
    checkpoint = options.checkpoint.resolve()
    if not (checkpoint / "expected.safetensors").exists():
        run_peer_script("make_checkpoint.py", "llama-1b", checkpoint)
    with empty_caches():
        for result in compare(program, checkpoint, options.ranks, options.peers):
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
