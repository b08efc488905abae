"""Llama 3.2 1B on larger batches and longer prompts: shardstep and its peers in one run, as lines of JSON."""

import argparse
import json
import tempfile
from pathlib import Path

from peers.shapes import REQUESTS, Llama
from programs import DECODE_PEERS, run_example, run_peer_script


def ours(program: Path | None, works: list[str]) -> dict[str, float]:
    """Tokens per second, for each work."""
    shape = Llama()
    config = {"model_type": "llama", "vocab_size": shape.vocab, "tie_word_embeddings": True}
    config |= {"hidden_size": shape.width, "intermediate_size": shape.mlp, "num_hidden_layers": shape.layers}
    config |= {"num_attention_heads": shape.heads, "num_key_value_heads": shape.kv_heads}
    config |= {"rope_theta": shape.rope_theta, "max_position_embeddings": 131072}
    requests = [REQUESTS[work] for work in works]
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        output = run_example("generation", program, folder, *(f"{r.batch}x{r.prompt_len}" for r in requests))
    return {
        work: json.loads(line)["prefill_tokens_per_s" if request.prefill else "decode_tokens_per_s"]
        for work, request, line in zip(works, requests, output.splitlines(), strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, help="the generation example (default: run it with cargo)")
    parser.add_argument("--works", nargs="+", choices=REQUESTS, default=list(REQUESTS)[1:])
    parser.add_argument("--peers", nargs="*", choices=DECODE_PEERS, default=list(DECODE_PEERS))
    options = parser.parse_args()

    own = ours(options.program, options.works)
    for work, speed in own.items():
        print(json.dumps({"work": work, "peer": "shardstep", "tokens_per_s": round(speed, 1)}), flush=True)
    for name in options.peers:
        for peer in map(json.loads, run_peer_script(*DECODE_PEERS[name], *options.works).splitlines()):
            speedup = own[peer["work"]] / peer["tokens_per_s"]
            print(json.dumps(peer | {"shardstep_speedup": round(speedup, 3)}), flush=True)


if __name__ == "__main__":
    main()
