"""Writes the checkpoints of this folder. Their makers' libraries say which weights they stand for.

It needs torch, transformers and compressed-tensors, and the sources of autoawq and auto-gptq:
make.py SOURCES
"""

import json
import runpy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors.naive_quantized.base import FloatQuantizationCompressor
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

GROUP = 32
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
# The stored tensors of a matrix by the ends of their names, and the weight that they stand for.
Quantized = tuple[dict[str, Tensor], Tensor]
Fields = dict[str, Any]


def words(*shape: int) -> Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def scales(*shape: int) -> Tensor:
    return (0.01 + 0.03 * torch.rand(shape)).half()


def awq(rows: int, columns: int) -> Quantized:
    groups = columns // GROUP
    stored = {
        "qweight": words(columns, rows // 8),
        "qzeros": words(groups, rows // 8),
        "scales": scales(groups, rows),
    }
    widen = runpy.run_path(f"{sys.argv[1]}/awq/utils/packing_utils.py")["dequantize_gemm"]
    return stored, widen(stored["qweight"], stored["qzeros"], stored["scales"].float(), 4, GROUP).T


def gptq(rows: int, columns: int, reorders: bool) -> Quantized:
    kind = runpy.run_path(f"{sys.argv[1]}/auto_gptq/nn_modules/qlinear/qlinear_cuda.py")["QuantLinear"]
    layer, groups = kind(4, GROUP, columns, rows, False, weight_dtype=torch.float32), columns // GROUP
    layer.qweight, layer.scales = words(columns // 8, rows), scales(groups, rows).float()
    # A zero is stored less 1, and its kernels disagree on what 15 then stands for.
    layer.qzeros = (
        words(groups, rows // 8) & ~0x11111111 if reorders else torch.full_like(layer.qzeros, 0x77777777)
    )
    layer.g_idx = layer.g_idx[torch.randperm(columns)] if reorders else layer.g_idx
    stored = {
        "qweight": layer.qweight,
        "qzeros": layer.qzeros,
        "scales": layer.scales.half(),
        "g_idx": layer.g_idx,
    }
    return stored | {"bias": torch.zeros(rows).half()}, layer(torch.eye(columns)).T


def compressed(rows: int, columns: int, weights: Fields) -> Quantized:
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights))
    shapes = {"tensor": (1,), "channel": (rows, 1), "group": (rows, columns // GROUP)}
    shape, is_float = shapes[weights["strategy"]], weights["type"] == "float"
    plain = {
        "weight": 0.1 * torch.randn(rows, columns),
        "weight_scale": scales(*shape).float() / (16 if is_float else 1),
    }
    if not weights["symmetric"]:
        plain["weight_zero_point"] = torch.randint(-3, 4, shape, dtype=torch.int8)
    compressor = FloatQuantizationCompressor if is_float else PackedQuantizationCompressor
    stored = compressor.compress(plain, scheme)
    return stored, compressor.decompress(dict(stored), scheme)["weight"]


def write(
    name: str, model_type: str, fields: Fields, quantize: Callable[[int, int], Quantized] | None
) -> None:
    torch.manual_seed(0)
    config = SIZES | ({} if quantize else {"num_local_experts": 8, "num_experts_per_tok": 2})
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **config), attn_implementation="eager"
    )
    stored = {}
    for path, weight in model.state_dict().items():
        weight.copy_((0.1 * torch.randn_like(weight) + ("norm" in path)).half())
        if quantize and path.endswith("_proj.weight"):
            parts, widened = quantize(*weight.shape)
            stored |= {path.removesuffix("weight") + end: part for end, part in parts.items()}
            weight.copy_(widened)
        elif path.endswith("_proj"):
            shape = (weight.shape[0], weight.shape[2], weight.shape[1] // GROUP)
            blocks = torch.randint(256, (*shape, GROUP // 2), dtype=torch.uint8)
            powers = torch.randint(121, 124, shape, dtype=torch.uint8)
            stored |= {f"{path}_blocks": blocks, f"{path}_scales": powers}
            weight.copy_(convert_moe_packed_tensors(blocks, powers, dtype=torch.float32))
        else:
            stored[path] = weight.half()
    folder, ids = Path(__file__).parent / name, torch.randint(1, SIZES["vocab_size"], (2, 9))
    folder.mkdir(exist_ok=True)
    config = {"model_type": model_type} | config | {"quantization_config": fields}
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")
    save_file({path: part.contiguous() for path, part in stored.items()}, folder / "model.safetensors")
    save_file({"input_ids": ids, "logits": model.eval()(ids).logits}, folder / "expected.safetensors")


@torch.no_grad()
def main() -> None:
    four = {"bits": 4, "group_size": GROUP}
    write("awq", "phi3", four | {"quant_method": "awq", "zero_point": True, "version": "GEMM"}, awq)
    for name, reorders in [("gptq", False), ("gptq_reordered", True)]:
        fields = four | {"quant_method": "gptq", "sym": not reorders, "desc_act": reorders}
        write(name, "llama", fields, partial(gptq, reorders=reorders))
    integers: Fields = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
    floats: Fields = {"num_bits": 8, "type": "float", "symmetric": True}
    for name, form, weights in [
        ("packed", "pack-quantized", integers | {"symmetric": True}),
        ("packed_with_zeros", "pack-quantized", integers | {"symmetric": False}),
        ("fp8_by_row", "float-quantized", floats | {"strategy": "channel"}),
        ("fp8_by_tensor", "float-quantized", floats | {"strategy": "tensor"}),
    ]:
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        fields = {
            "quant_method": "compressed-tensors",
            "format": form,
            "config_groups": groups,
            "ignore": ["lm_head"],
        }
        write(name, "qwen2", fields, partial(compressed, weights=weights))
    write("mxfp4", "gpt_oss", {"quant_method": "mxfp4"}, None)


if __name__ == "__main__":
    main()
