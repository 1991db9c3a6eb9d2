"""New weights into a running vLLM model, with proof that none was left out.

A layer whose kernel reads the weights as they come is overwritten where it lies. The others go through vLLM's
layer-wise reload, which builds each anew and then quantizes or packs it.
"""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod, VocabParallelEmbedding
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import SKIP_LOAD_TENSORS
from vllm.model_executor.model_loader.reload.utils import get_tensor_load_numel

from grpo.rollout.cpu_weights import plain_linear


@torch.no_grad()
def reload(model: Any, config: Any, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """vLLM's own reload_weights would leave a partly written layer as it is."""
    in_place = {name: layer for name, layer in model.named_modules() if is_plain(layer)}
    rebuilt = {name: layer for name, layer in model.named_modules() if name not in in_place}
    # Each source tensor fills whole rows, so a mark in each row shows any that is missing.
    marks = [
        (name, parameter.data.view(len(parameter), -1)[:, 0].fill_(torch.nan))
        for name, layer in in_place.items()
        for parameter in layer.parameters(recurse=False)
    ]
    with set_current_vllm_config(config):
        part_of_model: Any = SimpleNamespace(modules=rebuilt.values)
        initialize_layerwise_reload(part_of_model)
        for layer in rebuilt.values():
            _leave_out_padding(layer)
        model.load_weights(tensors)
        unwritten = _still_marked(marks) + _still_waiting(rebuilt)
        finalize_layerwise_reload(part_of_model, config.model_config)
    if unwritten:
        raise RuntimeError(f"The weight swap left parts of the engine unwritten: {'; '.join(unwritten)}")

    for layer in rebuilt.values():
        # The CPU's experts read a packed copy of their weights, which vLLM makes only on the first load.
        if hasattr(layer, "w13_weight") and not layer.w13_weight.is_cuda:
            layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)


def is_plain(layer: Any) -> bool:
    if type(getattr(layer, "quant_method", None)) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod):
        return layer.weight.is_cuda or getattr(layer, "cpu_linear", None) is plain_linear
    return type(layer) is RMSNorm


def _leave_out_padding(layer: Any) -> None:
    """Padding is never sent, and vLLM would hold the layer's tensors to the end while it waits for it."""
    if isinstance(layer, VocabParallelEmbedding):
        layer.weight.weight_loader_numel = layer.shard_indices.num_org_elements * layer.embedding_dim
    elif hasattr(layer, "w13_weight"):
        sizes = layer.moe_config
        down = len(layer.w2_weight) * sizes.hidden_dim_unpadded * sizes.intermediate_size_per_partition_unpadded
        layer.w13_weight.weight_loader_numel, layer.w2_weight.weight_loader_numel = 2 * down, down


def _still_marked(marks: list[tuple[str, Tensor]]) -> list[str]:
    counts = torch.stack([mark.isnan().sum() for _, mark in marks]).tolist()  # waits for the device only once
    return [
        f"{name} has {n} of {len(mark)} rows unwritten or NaN"
        for (name, mark), n in zip(marks, counts, strict=True)
        if n
    ]


def _still_waiting(layers: dict[str, Any]) -> list[str]:
    """A layer stops waiting for weights when as many elements were copied as it has."""
    found = []
    for name, layer in layers.items():
        info = get_layerwise_info(layer)
        parameters = (p for key, p in layer.named_parameters(recurse=False) if key not in SKIP_LOAD_TENSORS)
        needed = sum(get_tensor_load_numel(parameter) for parameter in parameters)
        if info.can_load() and info.load_numel < needed:
            found.append(f"{name} got {info.load_numel} of {needed} elements")
    return found
