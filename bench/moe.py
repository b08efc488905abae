"""A layer of experts on one GPU: shardstep and its peers in one run, as a line of JSON for each."""

import argparse
import json
from pathlib import Path

from programs import run_example, run_peer_script


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, help="the data_sizes example (default: run it with cargo)")
    output = run_example("data_sizes", parser.parse_args().program)
    print(output, end="", flush=True)
    own = {result["work"]: result for result in map(json.loads, output.splitlines())}
    for peer in map(json.loads, run_peer_script("torch_moe.py").splitlines()):
        speedup = peer["layer_us"] / own[peer["work"]]["layer_us"]
        print(json.dumps(peer | {"shardstep_speedup": round(speedup, 3)}))


if __name__ == "__main__":
    main()
