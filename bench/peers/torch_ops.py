"""Single ops under PyTorch in a CUDA graph: adds its time to each line that the `sweep` example prints.

Attention takes the faster of PyTorch's own choice and cuDNN's kernel, and with a window or documents
FlexAttention. Its keys and values are never paged.
"""

import json
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
import torch.nn.functional as F
from shapes import median_seconds
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

Case = dict[str, Any]
Op = Callable[..., Tensor]
Shapes = list[tuple[int, ...]]
CALLS = 4


def is_masked(c: Case) -> bool:
    return bool(c["window"] or c["documents"])


def attention(c: Case) -> tuple[Op, Shapes]:
    queries = 1 if c["decoding"] else c["tokens"]
    keys = (c["batch"], c["key_heads"], c["tokens"], c["width"])
    shapes: Shapes = [(c["batch"], c["heads"], queries, c["width"]), keys, keys]
    grouped = c["heads"] != c["key_heads"]
    if is_masked(c):
        ids = torch.arange(queries, device="cuda") * c["documents"] // queries

        def is_seen(_batch: Tensor, _head: Tensor, q: Tensor, k: Tensor) -> Tensor:
            near = (k <= q) & (q - k < c["window"]) if c["window"] else (k <= q) | (not c["causal"])
            return near & (ids[q] == ids[k]) if c["documents"] else near

        mask = create_block_mask(is_seen, 1, 1, queries, queries)
        flex = torch.compile(flex_attention, dynamic=False)
        return lambda *x: flex(*x, block_mask=mask, enable_gqa=grouped), shapes
    causal = c["causal"] and not c["decoding"]
    return lambda *x: F.scaled_dot_product_attention(*x, is_causal=causal, enable_gqa=grouped), shapes


def work(c: Case) -> tuple[Op, Shapes]:
    if c["op"] == "attention":
        return attention(c)
    if c["op"] == "matmul":
        x, weight = (c["batch"], c["rows"], c["depth"]), (c["depth"], c["columns"])
        return (F.linear, [x, weight[::-1]]) if c["transposed"] else (torch.matmul, [x, weight])
    rows, row = (c["rows"], c["width"]), (c["width"],)
    ops: dict[str, tuple[Op, Shapes]] = {
        "rms_norm": (lambda x, gain: F.rms_norm(x, row, gain, 1e-5), [rows, row]),
        "layer_norm": (lambda x, gain, bias: F.layer_norm(x, row, gain, bias), [rows, row, row]),
        "softmax": (lambda x: x.softmax(-1), [rows]),
        "sum": (lambda x: x.sum(c["dim"]), [rows]),
    }
    return ops[c["op"]]


def microseconds(c: Case, copies: int, backend: AbstractContextManager[object]) -> float:
    (op, shapes), dtype = work(c), torch.float32 if c["f32"] else torch.bfloat16

    def random(shape: tuple[int, ...]) -> Tensor:
        return torch.rand(shape, device="cuda", dtype=dtype) - 0.5

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with backend, torch.cuda.stream(stream):
        inputs = [[random(shape).requires_grad_(c["backward"]) for shape in shapes] for _ in range(copies)]
        given = [torch.rand_like(op(*x)) - 0.5 for x in inputs]

        def step() -> list[list[Tensor]]:
            outs = [op(*x) for x in inputs]
            if not c["backward"]:
                return [outs]
            pairs = zip(outs, inputs, given, strict=True)
            return [[gradient.contiguous() for gradient in torch.autograd.grad(*pair)] for pair in pairs]

        step()
        stream.synchronize()
        graph.capture_begin()
        kept = step()
        graph.capture_end()

    def replays() -> None:
        for _ in range(CALLS):
            graph.replay()
        torch.cuda.synchronize()

    replays()
    seconds = median_seconds(replays, 5)
    del kept
    return seconds * 1e6 / (CALLS * copies)


def main() -> None:
    with open(sys.argv[1]) as lines:
        for line in map(json.loads, lines):
            case = line["case"]
            times = [microseconds(case, line["copies"], nullcontext())]
            if case["op"] == "attention" and not is_masked(case) and not case["f32"]:
                with suppress(RuntimeError):  # cuDNN lacks some shapes.
                    times.append(microseconds(case, line["copies"], sdpa_kernel(SDPBackend.CUDNN_ATTENTION)))
            print(json.dumps(line | {"torch_us": min(times)}), flush=True)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
