"""The time and the memory that `explain` gives, over those measured on one GPU, as lines of JSON."""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from peers.family import Shape
from programs import build, run
from train import time_training

from models import MEAN_NEW_TOKENS, decode


@contextmanager
def used_memory() -> Iterator[list[int]]:
    """The bytes in use on the whole GPU, as sampled meanwhile."""
    samples: list[int] = []
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0", "-lms", "20"]
    with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as sampler:
        try:
            yield samples
        finally:
            sampler.terminate()
            samples.extend(int(line) << 20 for line in sampler.communicate()[0].split())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="+", metavar="WORK:SHAPE:BATCHxLENGTH", help="such as train:llama-1b:4x2048"
    )
    parser.add_argument("--program", type=Path, help="a shardstep binary (default: build one with cargo)")
    parser.add_argument("--generation", type=Path, help="the generation example (default: run it with cargo)")
    parser.add_argument("--gpu", default="h100", help="the profile of this card")
    options = parser.parse_args()

    program = (options.program or build()).resolve()
    for case in options.cases:
        work, rest = case.split(":", 1)
        name, sizes = rest.rsplit(":", 1)
        shape, (batch, length) = Shape.of(name), map(int, sizes.split("x"))
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "config.json").write_text(json.dumps(shape.config()))
            with used_memory() as samples:
                if work == "decode":
                    seconds = batch / decode(options.generation, Path(folder), batch, length)["tokens_per_s"]
                else:
                    seconds = (
                        time_training(program, Path(folder), shape.vocab, batch, length)["step_ms"] / 1e3
                    )
            explain = [program, "explain", "--json", "--gpu", options.gpu, "--model", folder, "--work", work]
            explain += ["--batch", batch, "--seq-len"]
            # The cache has room for all new tokens, and the timed ones lie in their middle.
            room = length + (MEAN_NEW_TOKENS - 1 if work == "decode" else 0)
            timed, held = (json.loads(run(*explain, tokens).stdout) for tokens in (length, room))
        figures = {
            "ms": seconds * 1e3,
            "time_ratio": timed["seconds"] / seconds,
            "peak_gib": max(samples) / 2**30,
        }
        figures["memory_ratio"] = held["memory"]["total"] / max(samples)
        print(
            json.dumps({"case": case} | {key: round(value, 3) for key, value in figures.items()}), flush=True
        )


if __name__ == "__main__":
    main()
