"""The layers of ResNet-50 on one GPU, beside cuDNN: each one's speed, and that of all together."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from programs import run_example

COPIES = CALLS = 4
Layer = tuple[int, int, int, int, int]


def resnet_50() -> list[Layer]:
    """The input's side and channels, the outputs, the size and the stride of each convolution."""
    layers, side, inputs = [(224, 3, 64, 7, 2)], 56, 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            layers += [(side, inputs, width, 1, 1), (side, width, width, 3, stride)]
            layers += [(side, inputs, 4 * width, 1, stride)] if block == 0 else []
            side, inputs = side // stride, 4 * width
            layers.append((side, width, inputs, 1, 1))
    return layers


def microseconds(work: Callable[[], object]) -> float:
    work()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        work()
    for _ in range(5):
        graph.replay()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            graph.replay()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / (CALLS * COPIES))
    return statistics.median(times)


def cudnn(batch: int, layer: Layer) -> dict[str, float]:
    side, inputs, outputs, size, stride = layer
    less = -(-side // stride)
    shapes = [(batch, side, side, inputs), (outputs, size, size, inputs), (batch, less, less, outputs)]
    copies = [
        [torch.randn(shape, dtype=torch.bfloat16, device="cuda").permute(0, 3, 1, 2) for shape in shapes]
        for _ in range(COPIES)
    ]
    settings = (None, [stride] * 2, [size // 2] * 2, [1, 1], False, [0, 0], 1)
    backward, wanted = torch.ops.aten.convolution_backward, [True, True, False]
    return {
        "forward": microseconds(lambda: [torch.convolution(x, w, *settings) for x, w, _ in copies]),
        "backward": microseconds(lambda: [backward(g, x, w, *settings, wanted) for x, w, g in copies]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--program", type=Path, help="the convolutions example (default: run it with cargo)")
    options = parser.parse_args()

    torch.backends.cudnn.benchmark = True
    layers = resnet_50()
    texts = [",".join(map(str, layer)) for layer in dict.fromkeys(layers)]
    lines = run_example("convolutions", options.program, options.batch, *texts).splitlines()
    own = {tuple(result["layer"]): result for result in map(json.loads, lines)}
    peer = {layer: cudnn(options.batch, layer) for layer in own}
    for name, group in [*((str(layer), [layer]) for layer in own), ("all", layers)]:
        totals = {
            way: [sum(of[one][way] for one in group) for of in (own, peer)] for way in ("forward", "backward")
        }
        print(f"{name:26}", *(f"{way} {a:7.1f} us {b / a:.2f}" for way, (a, b) in totals.items()), sep="   ")


if __name__ == "__main__":
    main()
