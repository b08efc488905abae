"""How well `explain` orders published training runs: a rank correlation for each model and size of run."""

import argparse
import json
import statistics
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from os import cpu_count
from pathlib import Path

from peers.family import Shape
from programs import ROOT, build, run

VOCAB, LENGTH = 131072, 4096


def places(values: list[float]) -> list[float]:
    return [sum(other < own for other in values) + values.count(own) / 2 for own in values]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, help="a shardstep binary (default: build one with cargo)")
    parser.add_argument("--gpus", type=int, nargs="+", default=[8], help="the sizes of the runs to compare")
    options = parser.parse_args()

    program = options.program or build()
    runs = json.loads((ROOT / "tests/oracle/clusters/ultrascale.json").read_text())
    groups: dict[tuple[str, int], list[dict[str, int]]] = defaultdict(list)
    for values in runs["rows"]:
        row = dict(zip(runs["columns"], values, strict=True))
        if row["gpus"] in options.gpus:
            groups[row["model"], row["gpus"]].append(row)

    def estimate(model: str, row: dict[str, int]) -> float | None:
        """Tokens a second for each GPU. A mesh with more stages or splits than we take has none."""
        layers, width, heads, mlp, tied = runs["shapes"][model]
        shape = Shape(layers, width, heads, heads, width // heads, mlp, VOCAB, tied)
        flags = [f"--mesh=pp={row['pp']},dp={row['dp']},tp={row['tp']}", f"--batch={row['global_batch']}"]
        flags += [f"--micro-batches={row['accumulation']}", f"--seq-len={LENGTH}", "--work=train", "--json"]
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "config.json").write_text(json.dumps(shape.config()))
            try:
                plan = json.loads(run(program, "explain", "--model", folder, *flags).stdout)
            except SystemExit:
                return None
        return float(plan["tokens_per_second"]) / row["gpus"]

    for (model, gpus), rows in groups.items():
        with ThreadPoolExecutor(cpu_count()) as pool:
            estimates = list(pool.map(estimate, [model] * len(rows), rows))
        pairs = [(own, float(row["tokens_s_gpu"])) for own, row in zip(estimates, rows, strict=True) if own]
        correlation = statistics.correlation(*(places(list(side)) for side in zip(*pairs, strict=True)))
        ratio = statistics.median(own / published for own, published in pairs)
        print(f"{model} on {gpus}: {len(pairs)} of {len(rows)} runs, {correlation=:.2f}, {ratio=:.2f}")


if __name__ == "__main__":
    main()
