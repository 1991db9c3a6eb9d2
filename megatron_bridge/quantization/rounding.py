"""Weight-only quantization with ModelOpt, in training and in the export.

The optimizer's master weights stay exact. After each update the model's parameters are set to their quantized
values, and the gradient at those values updates the masters: the straight-through estimator. So the layers need no
change, and the weight sync hands the engine the very weights that the trainer uses. The quantizers' only state is each
weight's range, which is calibrated on the source model, and so is the same after every resume.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_bridge.quantization.formats import NVFP4_BLOCK, Format, quantized
from megatron_bridge.source import Source
from megatron_bridge.spec.architecture import HEAD, Architecture
from megatron_bridge.weights.views import read_tensor

FP8_MAX = 448.0
FP4_MAX = 6.0


def weight_range(form: Format, weight: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """The largest magnitude of each row (FP8) or of the whole matrix (NVFP4), over the shards in `group`."""
    magnitudes = weight.detach().abs()
    largest = (magnitudes.amax(1, keepdim=True) if form == "fp8" else magnitudes.amax()).float()
    if group is not None:
        dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    return largest.clamp(min=1e-12)


def _quantize(form: Format, weight: Tensor, largest: Tensor) -> tuple[Any, dict[str, Tensor]]:
    """ModelOpt's quantized tensor, and its scales under the names that a checkpoint gives them."""
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    weight = weight.float().clamp(-largest, largest)  # training may take a weight past its calibrated range
    if form == "fp8":
        values, scale = FP8QTensor.quantize(weight, largest / FP8_MAX)
        return values, {"weight_scale": scale[:, 0]}
    values, scale, overall = NVFP4QTensor.quantize(weight, NVFP4_BLOCK, None, largest / (FP4_MAX * FP8_MAX))
    return values, {"weight_scale": scale, "weight_scale_2": overall}


def fake_quantized(form: Format, weight: Tensor, largest: Tensor) -> Tensor:
    values, scales = _quantize(form, weight, largest)
    if form == "fp8":
        arguments: dict[str, Any] = {"scale": scales["weight_scale"][:, None]}
    else:
        arguments = {"scale": scales["weight_scale"], "double_scale": scales["weight_scale_2"]}
        arguments["block_sizes"] = {-1: NVFP4_BLOCK}
    result: Tensor = values.dequantize(torch.float32, **arguments)
    return result


def _matrices(model: Architecture) -> dict[str, set[str]]:
    """Each quantized tensor, with those that share its parameter. Engines fuse them too, so they need one range."""
    matrices = {}
    for weight in filter(quantized, model.layer_weights):
        for name in weight.tensors:
            matrices[name] = set(weight.tensors)
    return matrices


def quantized_tensors(
    form: Format, source: Source, tensors: Iterable[tuple[str, Tensor]], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Master weights -> the tensors of a ModelOpt checkpoint. `dtype` is the policy's."""
    matrices = _matrices(source.architecture)
    for name, tensor in tensors:
        if name not in matrices:
            yield name, tensor
            continue
        ranges = [
            weight_range(form, read_tensor(source, x).to(dtype)) for x in ([name] if form == "fp8" else matrices[name])
        ]
        values, scales = _quantize(form, tensor.to(dtype), torch.stack(ranges).amax(0))
        yield name, values._quantized_data
        yield from ((name.removesuffix("weight") + suffix, scale) for suffix, scale in scales.items())


def write_quantization_config(form: Format, model: Architecture, folder: Path) -> None:
    import modelopt
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format

    matrices = _matrices(model)
    others = {name for name, shape in model.tensors.items() if len(shape) == 2 and name not in matrices} | {HEAD}
    details: dict[str, Any] = {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}
    if form == "nvfp4":
        details = {"quant_algo": "W4A16_NVFP4", "group_size": NVFP4_BLOCK}
    details |= {"kv_cache_quant_algo": None, "exclude_modules": sorted(x.removesuffix(".weight") for x in others)}
    described = {"producer": {"name": "modelopt", "version": modelopt.__version__}, "quantization": details}
    (folder / "hf_quant_config.json").write_text(json.dumps(described, indent=2) + "\n")
    config = json.loads((folder / "config.json").read_bytes())
    config["quantization_config"] = convert_hf_quant_config_format(described)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
