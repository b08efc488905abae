"""Single ops of seeded random shapes on one GPU, beside PyTorch: the worst ratios, and their means."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from programs import run_example, run_peer_script


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="seeds, or cases as JSON (default: the seeds 0 to 99)")
    parser.add_argument("--program", type=Path, help="the sweep example (default: run it with cargo)")
    parser.add_argument("--worst", type=int, default=10, help="how many cases to print")
    options = parser.parse_args()

    with tempfile.NamedTemporaryFile("w") as file:
        print(
            run_example("sweep", options.program, *(options.cases or range(100))),
            end="",
            file=file,
            flush=True,
        )
        results = [json.loads(line) for line in run_peer_script("torch_ops.py", file.name).splitlines()]
    for result in results:
        result["speedup"] = result["torch_us"] / result["us"]
    for result in sorted(results, key=lambda result: result["speedup"])[: options.worst]:
        print(f"{result['speedup']:.2f} {result['us']:8.1f} us  {json.dumps(result['case'])}")
    for op in [*sorted({result["case"]["op"] for result in results}), None]:
        ratios = [result["speedup"] for result in results if op in (None, result["case"]["op"])]
        mean = statistics.geometric_mean(ratios)
        print(f"{op or 'all'}: {len(ratios)} cases, worst {min(ratios):.2f}, geometric mean {mean:.2f}")


if __name__ == "__main__":
    main()
