"""New weights into a running vLLM model, layer by layer, with proof that none was left out."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import SKIP_LOAD_TENSORS
from vllm.model_executor.model_loader.reload.utils import get_tensor_load_numel


@torch.no_grad()
def reload(model: Any, config: Any, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """vLLM's own reload_weights, with a check in the middle: it would leave a partly written layer as it is."""
    with set_current_vllm_config(config):
        initialize_layerwise_reload(model)
        for layer in model.modules():
            _leave_out_padding(layer)
        model.load_weights(tensors)
        unwritten = _unwritten(model)
        finalize_layerwise_reload(model, config.model_config)
    if unwritten:
        raise RuntimeError(f"The weight swap left parts of the engine unwritten: {'; '.join(unwritten)}")

    for layer in model.modules():
        # The CPU's experts read a packed copy of their weights, which vLLM makes only on the first load.
        if hasattr(layer, "w13_weight") and not layer.w13_weight.is_cuda:
            layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)


def _leave_out_padding(layer: Any) -> None:
    """Padding is never sent, and vLLM would hold the layer's tensors to the end while it waits for it."""
    if isinstance(layer, VocabParallelEmbedding):
        layer.weight.weight_loader_numel = layer.shard_indices.num_org_elements * layer.embedding_dim
    elif hasattr(layer, "w13_weight"):
        sizes = layer.moe_config
        down = len(layer.w2_weight) * sizes.hidden_dim_unpadded * sizes.intermediate_size_per_partition_unpadded
        layer.w13_weight.weight_loader_numel, layer.w2_weight.weight_loader_numel = 2 * down, down


def _unwritten(model: torch.nn.Module) -> list[str]:
    """A layer stops waiting for weights when as many elements were copied as it has."""
    found = []
    for name, layer in model.named_modules():
        info = get_layerwise_info(layer)
        parameters = (p for key, p in layer.named_parameters(recurse=False) if key not in SKIP_LOAD_TENSORS)
        needed = sum(get_tensor_load_numel(parameter) for parameter in parameters)
        if info.can_load() and info.load_numel < needed:
            found.append(f"{name} got {info.load_numel} of {needed} elements")
    return found
