"""Writes PyTorch's results and gradients for the ops that `tests/oracle/ops` lacks, in its format."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

torch.manual_seed(0)
NAN, INF = float("nan"), float("inf")
cases, tensors = [], {}


def case(op, function, inputs, backward=True, **attrs):
    name = f"{op}-{sum(other['op'] == op for other in cases)}"

    def keep(label, tensor):
        tensors[f"{name}.{label}"] = tensor.detach().contiguous().clone()
        return f"{name}.{label}"

    inputs = [torch.randn(x) if isinstance(x, tuple) else x for x in inputs]
    inputs = [x.requires_grad_(backward and x.is_floating_point()) for x in inputs]
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    upstream = torch.randn(outputs[0].shape) if backward else None
    if backward:
        outputs[0].backward(upstream)
    cases.append(
        {
            "name": name,
            "op": op,
            "note": "",
            "attrs": attrs,
            "inputs": [keep(f"in{at}", x) for at, x in enumerate(inputs)],
            "outputs": [keep(f"out{at}", y) for at, y in enumerate(outputs)],
            "grad_output": keep("upstream", upstream) if backward else None,
            "grad_inputs": [
                None if x.grad is None else keep(f"grad{at}", x.grad) for at, x in enumerate(inputs)
            ],
            "tol": 2e-5,
        }
    )


def conv(shape, weight, stride=(1,), padding=(0,), dilation=(1,)):
    op, groups = f"conv{len(shape) - 2}d", shape[1] // weight[1]
    settings = {"stride": stride, "padding": padding, "dilation": dilation}
    case(op, lambda x, w: getattr(F, op)(x, w, groups=groups, **settings), [shape, weight], **settings)


def pool(kind, x, size, backward=True, **settings):
    function = getattr(F, f"{kind}{len(size)}d")
    case(kind, lambda x: function(x, size, **settings), [x], backward, size=size, **settings)


def few(*shape):
    """Floats with many ties."""
    return torch.randint(-3, 4, shape).float()


conv((2, 3, 11), (4, 3, 3), padding=(1,))
conv((2, 6, 17), (4, 3, 4), stride=(3,), padding=(2,), dilation=(2,))
conv((3, 5, 9), (5, 1, 4), padding=(3,))
conv((2, 8, 7, 6), (9, 8, 3, 3), padding=(1,))
conv((2, 3, 13, 12), (8, 3, 7, 7), stride=(2,), padding=(3,))
conv((2, 8, 6, 5), (16, 8, 1, 1))
conv((1, 8, 7, 8), (5, 8, 1, 1), stride=(2,))
conv((2, 10, 9, 8), (6, 5, 3, 2), stride=(2, 1), padding=(0, 2), dilation=(1, 3))
conv((2, 8, 9, 7), (16, 1, 3, 3), stride=(2,), padding=(1,))
conv((1, 4, 10, 9), (6, 2, 2, 2), stride=(3,), padding=(3,), dilation=(2,))
conv((2, 2, 3, 3), (3, 2, 3, 3))
conv((0, 2, 4, 5), (3, 2, 3, 3), padding=(1,))
pool("max_pool", (2, 8, 9, 8), (3, 3), stride=(2, 2), padding=(1, 1))
pool("max_pool", few(2, 3, 8, 7), (2, 2))
pool("max_pool", few(2, 3, 12) - 5, (3,), stride=(1,), padding=(1,), dilation=(2,))
pool("max_pool", torch.tensor([[[1.0, NAN, -INF, -INF, 2.0, INF]]]), (2,), backward=False)
pool("avg_pool", (2, 8, 7, 9), (3, 2), stride=(2, 1), padding=(1, 1))
pool("avg_pool", (3, 2, 11), (4,))

odd = torch.tensor([0.0, NAN, -0.0, INF, -1.5, -INF, 0.0, NAN, 1e-40, -1.5, 2.0])
for x, dim in [((3, 13), -1), (few(9, 4), 0), (few(2, 7, 3), 1), (odd, 0), ((2, 0), 1), ((1,), 0)]:
    case("sort", lambda x, dim=dim: tuple(x.sort(dim=dim, stable=True)), [x], dim=dim)
case("sort", lambda x: tuple(x.sort(stable=True)), [torch.randint(-(2**40), 2**40, (2, 10))], False, dim=-1)
for x, k, dim in [((2, 40), 20, 1), ((70,), 70, 0), ((4, 3), 0, 0)]:
    case("topk", lambda x, k=k, dim=dim: tuple(x.topk(k, dim)), [x], k=k, dim=dim)
for x in [torch.randint(0, 9, (4, 5)), few(13), torch.zeros(0)]:
    case("unique", lambda x: x.unique(return_inverse=True), [x], False)

for shape, places, dim in [((4, 7), (4, 5), 1), ((5, 3, 2), (9, 3, 2), 0), ((6,), (11,), 0)]:
    index = torch.randint(0, shape[dim], places)
    case("gather", lambda x, i, dim=dim: x.gather(dim, i), [shape, index], dim=dim)
    case("scatter_add", lambda x, i, v, dim=dim: x.scatter_add(dim, i, v), [shape, index, places], dim=dim)
    case("scatter", lambda x, i, v, dim=dim: x.scatter(dim, i, v), [shape, index, places], False, dim=dim)
case(
    "scatter", lambda x, i, v: x.scatter(1, i, v), [(3, 7), torch.rand(3, 7).argsort()[:, :4], (3, 4)], dim=1
)

for dim in [0, -1]:
    case("stack", lambda *parts, dim=dim: torch.stack(parts, dim), [(3, 5)] * 3, dim=dim)
    case("flip", lambda x, dim=dim: x.flip(dim), [(5, 9)], dim=dim)
case("split", lambda x: x.split([2, 5], 1), [(3, 7)], dim=1, k=2)
for by, dim in [(2, 1), (-3, 0), (17, 1), (0, 0)]:
    case("roll", lambda x, by=by, dim=dim: x.roll(by, dim), [(5, 7)], by=by, dim=dim)
for by in [0, -1, 2]:
    case("tril", lambda x, by=by: x.tril(by), [(2, 5, 4)], by=by)
case("one_hot", lambda x: F.one_hot(x, 6), [torch.randint(0, 6, (3, 4))], False, k=6)
for dims, keepdim, k in [([1], False, 1), ([0, 2], True, 0)]:
    settings = {"dims": dims, "keepdim": keepdim}
    case(
        "var",
        lambda x, s=settings, k=k: x.var(s["dims"], correction=k, keepdim=s["keepdim"]),
        [(3, 7, 2)],
        k=k,
        **settings,
    )
    case(
        "logsumexp",
        lambda x, s=settings: x.logsumexp(s["dims"], s["keepdim"]),
        [torch.randn(3, 7, 2) * 60],
        **settings,
    )
edges = torch.tensor([[-INF, -INF], [INF, 1.0], [NAN, 0.0]])
case("logsumexp", lambda x: x.logsumexp(1), [edges], False, dims=[1])
wide = torch.tensor([-100.0, -20.0, -0.9, -0.4, -1e-6, 0.0, 1e-6, 0.3, 0.6, 5.0, 30.0, 80.0])
for op, function in [
    ("log1p", torch.log1p),
    ("expm1", torch.expm1),
    ("softplus", F.softplus),
    ("log_sigmoid", F.logsigmoid),
]:
    case(op, function, [wide[2 * (op == "log1p") :].clone()])
    case(op, function, [torch.tensor([-INF, INF, NAN, -1.0, -2.0, 200.0])], False)
for equation, shapes in [
    ("...ij,...jk->...ik", [(2, 1, 3, 4), (5, 4, 2)]),
    ("bi,ij,bj->b", [(3, 4), (4, 5), (3, 5)]),
    ("ab,bc,cd,de", [(2, 6), (6, 3), (3, 5), (5, 4)]),
    ("i...j->j...", [(3, 2, 4, 5)]),
    ("ii,ij->j", [(4, 4), (4, 3)]),
    ("...a,a", [(2, 3, 4), (4,)]),
]:
    case("einsum", lambda *all, equation=equation: torch.einsum(equation, *all), shapes, equation=equation)

folder = Path(__file__).parent / "ops"
folder.mkdir(exist_ok=True)
(folder / "cases.jsonl").write_text("".join(json.dumps(one) + "\n" for one in cases))
save_file(tensors, folder / "cases.safetensors", {"torch": torch.__version__})
