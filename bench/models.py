"""A model of any shape on one GPU, beside compiled PyTorch in the same run, as lines of JSON."""

import argparse
import json
import tempfile
from pathlib import Path

from peers.family import Shape
from programs import Result, build, run_example, run_peer_script
from train import time_training

# The timed tokens of the generation example come after this many new ones, on average.
MEAN_NEW_TOKENS = 65


def decode(program: Path | None, folder: Path, batch: int, context: int) -> Result:
    output = run_example("generation", program, folder, f"{batch}x{context - MEAN_NEW_TOKENS}")
    return {"tokens_per_s": round(json.loads(output)["decode_tokens_per_s"], 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["decode", "train"])
    parser.add_argument("shape", help="a name in peers/family.py, or its fields as JSON")
    parser.add_argument("cases", nargs="+", metavar="BATCHxLENGTH")
    parser.add_argument("--program", type=Path, help="the generation example, or shardstep for training")
    parser.add_argument("--alone", action="store_true", help="leave PyTorch out")
    options = parser.parse_args()

    shape = Shape.of(options.shape)
    for case in options.cases:
        batch, length = map(int, case.split("x"))
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "config.json").write_text(json.dumps(shape.config()))
            if options.work == "decode":
                own = decode(options.program, folder, batch, length)
            else:
                program = (options.program or build()).resolve()
                own = time_training(program, folder, shape.vocab, batch, length)
        result = {"work": f"{options.work} {options.shape} {case}", "shardstep": own}
        if not options.alone:
            peer = json.loads(run_peer_script("torch_family.py", options.work, options.shape, case))
            if options.work == "decode":
                speedup = own["tokens_per_s"] / peer["tokens_per_s"]
            else:
                speedup = peer["step_ms"] / own["step_ms"]
            result |= {"torch": peer, "shardstep_speedup": round(speedup, 3)}
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
