#!/usr/bin/env python3
"""Measures `shardstep serve` through HTTP, and prints a line of JSON for each case.

    bench/serve.py DIR --make llama-8b --program target/release/shardstep [CASE...] [-- FLAG...]

`--make` first fills DIR with random weights for a config of bench/configs, unless it has them.
That needs torch and safetensors; the rest needs only the standard library.
The flags after `--` go to the server.
"""

import argparse
import asyncio
import http.client
import json
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from programs import ROOT, build

Figures = dict[str, Any]
# The tokens of each request's prompt and of its answer.
Work = list[tuple[int, int]]

SHORT: Work = [(32, 64)] * 297
LONG: Work = [(8192, 64)] * 3
WORKS: dict[str, Work] = {"decode": [(32, 2048)] * 128, "prefill": [(4096, 1)] * 32, "single": [(32, 512)]}
CASES = ["start", *WORKS, "mixed"]


def make_model(folder: Path, name: str) -> None:
    """Random bf16 weights for a model of Llama's layout, and a tokenizer whose word `w7` has the id 7."""
    import torch
    from safetensors.torch import save_file

    config = json.loads((ROOT / "bench/configs" / name / "config.json").read_text())
    if config["model_type"] not in ("llama", "mistral") or "quantization_config" in config:
        sys.exit(f"{name} is not an unquantised model of Llama's layout")
    width, mlp, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    head = config.get("head_dim") or width // config["num_attention_heads"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer: dict[str, list[int]] = {"input_layernorm": [width], "post_attention_layernorm": [width]}
    layer |= {"self_attn.q_proj": [queries, width], "self_attn.o_proj": [width, queries]}
    layer |= {"self_attn.k_proj": [keys, width], "self_attn.v_proj": [keys, width]}
    layer |= {"mlp.gate_proj": [mlp, width], "mlp.up_proj": [mlp, width], "mlp.down_proj": [width, mlp]}
    files = [{"model.embed_tokens": [vocab, width], "model.norm": [width]}]
    files += [] if config.get("tie_word_embeddings") else [{"lm_head": [vocab, width]}]
    for index in range(config["num_hidden_layers"]):
        files.append({f"model.layers.{index}.{part}": shape for part, shape in layer.items()})

    def weight(shape: list[int]) -> Any:
        empty = torch.empty(
            shape, dtype=torch.bfloat16, device="cuda" if torch.cuda.is_available() else "cpu"
        )
        return (empty.fill_(1) if len(shape) == 1 else empty.normal_(std=0.02)).cpu()

    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    places: dict[str, str] = {}
    for number, shapes in enumerate(files, 1):
        file = f"model-{number:05}-of-{len(files):05}.safetensors"
        save_file({f"{part}.weight": weight(shape) for part, shape in shapes.items()}, folder / file)
        places |= {f"{part}.weight": file for part in shapes}
    words = {"type": "WordLevel", "vocab": {f"w{id}": id for id in range(vocab)}, "unk_token": "w0"}
    (folder / "tokenizer.json").write_text(
        json.dumps({"pre_tokenizer": {"type": "Whitespace"}, "model": words})
    )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config))


class Exchange(asyncio.Protocol):
    """One streamed request. It parses nothing until the clock has stopped."""

    def __init__(self, body: bytes) -> None:
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        self.request = (
            f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
        )
        self.received = bytearray()
        self.first_token = 0.0
        self.ended: asyncio.Future[float] = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        cast(asyncio.Transport, transport).write(self.request)

    def data_received(self, data: bytes) -> None:
        self.received += data
        if not self.first_token and b"data: " in self.received:
            self.first_token = time.perf_counter()

    def connection_lost(self, error: Exception | None) -> None:
        self.ended.set_result(time.perf_counter())

    def check(self, prompt: int, new: int) -> None:
        events = [line[6:] for line in self.received.splitlines() if line.startswith(b"data: ")]
        usage = json.loads(events[-2])["usage"] if events[-1:] == [b"[DONE]"] else {}
        if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (prompt, new):
            sys.exit(f"a request failed: {self.received[-600:].decode(errors='replace')}")


@dataclass
class Server:
    port: int
    vocab: int

    def body(self, prompt: int, new: int) -> bytes:
        fields: Figures = {
            "prompt": random.choices(range(self.vocab), k=prompt),
            "max_tokens": new,
            "temperature": 0,
        }
        fields |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        return json.dumps(fields).encode()

    async def send(self, work: Work) -> Figures:
        loop, exchanges = asyncio.get_running_loop(), [Exchange(self.body(*sizes)) for sizes in work]

        async def finish(exchange: Exchange) -> float:
            await loop.create_connection(lambda: exchange, "127.0.0.1", self.port)
            return await exchange.ended

        start = time.perf_counter()
        seconds = max(await asyncio.gather(*map(finish, exchanges))) - start
        for exchange, sizes in zip(exchanges, work):
            exchange.check(*sizes)
        first = min(exchange.first_token for exchange in exchanges) - start
        return {"requests": len(work), "seconds": round(seconds, 4), "first_token_seconds": round(first, 4)}

    def is_warm(self) -> bool:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET", "/metrics")
            return b"\nshardstep_warm 1\n" in connection.getresponse().read()

    def measure(self, work: Work) -> Figures:
        """All requests at once, after an unmeasured round with other prompts and short answers."""
        while not self.is_warm():
            time.sleep(0.1)
        asyncio.run(self.send([(prompt, min(new, 16)) for prompt, new in work]))
        return asyncio.run(self.send(work))


@contextmanager
def serving(program: Path, model: Path, flags: list[str]) -> Iterator[Server]:
    vocab = json.loads((model / "config.json").read_text())["vocab_size"]
    command = [str(program.resolve()), "serve", "--model", str(model), "--port", "0", "--json", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline() if process.stdout else ""
            if not line:
                sys.exit("the server did not start")
            yield Server(int(json.loads(line)["url"].rsplit(":", 1)[1]), vocab)
        finally:
            process.terminate()


def run_case(server: Server, case: str) -> Figures:
    if case == "mixed":
        mixed = [sizes for index, long in enumerate(LONG) for sizes in [long, *SHORT[index :: len(LONG)]]]
        short, long, both = (server.measure(work)["seconds"] for work in (SHORT, LONG, mixed))
        return {
            "short_seconds": short,
            "long_seconds": long,
            "seconds": both,
            "ratio": round(both / (short + long), 3),
        }
    figures = server.measure(WORKS[case])
    tokens = sum(prompt if case == "prefill" else new for prompt, new in WORKS[case])
    return figures | {"tokens_per_s": round(tokens / figures["seconds"], 1)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="the model's folder")
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--program", type=Path, help="the shardstep program (default: build it)")
    parser.add_argument("--make", metavar="CONFIG", help="a folder's name in bench/configs")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options, flags = parser.parse_intermixed_args(sys.argv[1:end]), sys.argv[end + 1 :]
    cases = options.cases or CASES
    if unknown := set(cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    if options.make and not (options.model / "config.json").exists():
        make_model(options.model, options.make)
    program = options.program or build("serve")

    # The first start fills the caches of files and of compiled kernels, and the second finds them warm.
    starts = []
    for is_last in [False, True] if "start" in cases else [True]:
        start = time.perf_counter()
        with serving(program, options.model, flags) as server:
            listening = round(time.perf_counter() - start, 3)
            asyncio.run(server.send([(32, 16)]))
            starts.append(round(time.perf_counter() - start, 3))
            if is_last and "start" in cases:
                figures = {"seconds": starts[1], "listening_seconds": listening, "cold_seconds": starts[0]}
                print(json.dumps({"case": "start"} | figures), flush=True)
            for case in cases if is_last else []:
                if case != "start":
                    print(json.dumps({"case": case} | run_case(server, case)), flush=True)


if __name__ == "__main__":
    main()
