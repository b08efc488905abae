"""The models of configs/ on one GPU, as lines of JSON.

decode   tokens a second, and at batch 1 their share of what the bytes that are read allow
train    the time of a step, beside compiled transformers in the same run
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from peers.family import BYTES_PER_S
from programs import ROOT, Result, build, run_example, run_peer_script
from train import time_training


def text_config(folder: Path) -> Result:
    config: Result = json.loads((folder / "config.json").read_text())
    text: Result = config.get("text_config", config)
    return text


def decode(program: Path | None, folder: Path, cases: list[str]) -> list[Result]:
    config, results = text_config(folder), []
    experts = config.get("num_experts") or config.get("num_local_experts") or config.get("n_routed_experts")
    chosen = config["num_experts_per_tok"] / experts if experts else 0
    for own in map(json.loads, run_example("generation", program, folder, *cases).splitlines()):
        speed = own["decode_tokens_per_s"]
        result = {"case": own["request"], "tokens_per_s": round(speed, 1)}
        if own["request"].startswith("1x"):
            read = own["dense_bytes"] + own["expert_bytes"] * chosen + own["cache_bytes"]
            result["share_of_limit"] = round(speed * read / BYTES_PER_S, 3)
        results.append(result | {"prefill_tokens_per_s": round(own["prefill_tokens_per_s"])})
    return results


def train(program: Path | None, folder: Path, case: str, alone: bool) -> Result:
    batch, length = map(int, case.split("x"))
    with tempfile.TemporaryDirectory() as name:
        shutil.copy(folder / "config.json", name)
        vocab = text_config(folder)["vocab_size"]
        own = time_training((program or build()).resolve(), Path(name), vocab, batch, length)
    if alone:
        return {"case": case, "shardstep": own}
    peer = json.loads(run_peer_script("transformers_train.py", folder, batch, length))
    speedup = round(peer["step_ms"] / own["step_ms"], 3)
    return {"case": case, "shardstep": own, "transformers": peer, "shardstep_speedup": speedup}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", choices=["decode", "train"])
    parser.add_argument("models", nargs="+", help="folders in configs/")
    parser.add_argument("--cases", nargs="+", metavar="BATCHxLENGTH", required=True)
    parser.add_argument("--program", type=Path, help="the generation example, or shardstep for training")
    parser.add_argument("--alone", action="store_true", help="leave transformers out")
    options = parser.parse_args()

    for model in options.models:
        folder = ROOT / "bench/configs" / model
        if options.work == "decode":
            results = decode(options.program, folder, options.cases)
        else:
            results = [train(options.program, folder, case, options.alone) for case in options.cases]
        for result in results:
            print(json.dumps({"work": f"{options.work} {model}"} | result), flush=True)


if __name__ == "__main__":
    main()
