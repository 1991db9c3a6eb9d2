"""Adapters merged into their weights, or written for PEFT."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from megatron_bridge.lora.factors import Lora, factors_of, is_adapter
from megatron_bridge.spec.architecture import Architecture


def merged(model: Architecture, lora: Lora, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """The model's tensors, out of a stream in which each adapter comes before its weight."""
    factors = factors_of(model)
    adapters = {}
    for name, tensor in tensors:
        if is_adapter(name):
            adapters[name] = tensor
        elif name in factors:
            a, b = (adapters[factor].float() for factor in factors[name])
            yield name, torch.addmm(tensor.float(), b, a, alpha=lora.scale).to(tensor.dtype)
        else:
            yield name, tensor


def write_adapter(folder: Path, model: Architecture, lora: Lora, adapters: Mapping[str, Tensor], base: str) -> None:
    tensors = {}
    modules = []
    for name, factors in factors_of(model).items():
        # PEFT goes by transformers' modules, and transformers renames Nemotron-H's backbone as it loads.
        modules.append(name.removesuffix(".weight").replace("backbone.", "model."))
        for letter, factor in zip("AB", factors, strict=True):
            tensors[f"base_model.model.{modules[-1]}.lora_{letter}.weight"] = adapters[factor].clone()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    (folder / "adapter_model.safetensors").chmod(folder.stat().st_mode & 0o666)
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base, "r": lora.rank}
    config |= {"lora_alpha": lora.alpha, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
