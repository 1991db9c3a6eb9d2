"""What an engine is built from, and the rules for it. Importing this does not import vLLM."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from megatron_bridge.architecture import Architecture
from megatron_bridge.blocks import DeltaNet, Experts
from megatron_bridge.errors import UserError, did_you_mean
from megatron_bridge.layout import broken_tensor_rules

# Engine arguments that the product depends on, with the flag to use where there is one.
RESERVED = {
    "model": "--model",
    "dtype": "--dtype",
    "tensor_parallel_size": "--rollout-tp",
    "max_model_len": "--max-prompt-tokens and --max-new-tokens",
    "hf_overrides": "--model-overrides",
    "quantization": "--rollout-fp8",
    "enable_return_routed_experts": "--router-replay",
    "enable_sleep_mode": "--offload",
    "seed": "--seed",
    **dict.fromkeys(("pipeline_parallel_size", "data_parallel_size", "distributed_executor_backend"), ""),
    **dict.fromkeys(("load_format", "logprobs_mode", "generation_config", "speculative_config"), ""),
}

FP8_BLOCK = 128  # columns that share a scale
# vLLM's layers that --rollout-fp8 leaves in bfloat16: routers, shared experts' gates, and delta nets' gates.
# They are tiny, and their rounding would change which experts a token gets, or what a state forgets.
NOT_QUANTIZED = ("*.gate", "*.shared_expert_gate", "*.in_proj_ba", "*.in_proj_a", "*.in_proj_b")


@dataclass(frozen=True)
class EngineOptions:
    tp: int
    dtype: str
    max_tokens: int  # of a prompt and its completion
    max_sequences: int  # at once
    cache_bytes: int  # for keys, values and recurrent state
    sleeps: bool = False
    fp8: bool = False
    routes: bool = False
    real_weights: bool = False  # load the source's, since no trainer will send any
    packs: bool = True  # on a CPU, lay the weights out for the kernels after each swap
    stop: tuple[str, ...] = ()  # strings that end a completion
    extra: Mapping[str, Any] = field(default_factory=dict)


def engine_dtype(model: Architecture, trainer_dtype: str) -> str:
    """vLLM's delta net kernels take no float32, on either device."""
    return "bfloat16" if model.sizes(DeltaNet) else trainer_dtype


def caches_prefixes(model: Architecture, routes: bool, cuda: bool) -> bool:
    """With recurrent layers, only where vLLM needs it to report its routes."""
    return not model.recurrent or (cuda and routes)


def _broken_fp8_rules(model: Architecture, flag: str, tp: int) -> Iterator[str]:
    """vLLM pads the experts to whole blocks, and no other matrix."""
    for layer in {layer.kind: layer for layer in model.layers}.values():
        for weight in layer.weights:
            shape = weight.shard_shape(tp)
            is_quantized = len(shape) == 2 and weight.split != "none" and weight.expert is None
            if is_quantized and shape[1] % FP8_BLOCK:
                yield (
                    f"--rollout-fp8 scales blocks of {FP8_BLOCK} columns, and under {flag} a rank would have "
                    f"{shape[1]} of {weight.rows[0].tensor}"
                )


def broken_engine_rules(
    model: Architecture, tp: int, ranks_per_node: int, ranks: int, cuda: bool, fp8: bool = False
) -> Iterator[str]:
    flag = f"--rollout-tp {tp}"
    yield from broken_tensor_rules(model, flag, tp)
    if ranks % tp or (ranks_per_node % tp and (tp % ranks_per_node or not cuda)):
        yield f"{flag} must divide the ranks of a node ({ranks_per_node})"
    if math.ceil(model.vocab / 64) * 64 % tp:
        yield f"{flag} must divide the vocabulary, which vLLM pads to {math.ceil(model.vocab / 64) * 64}"
    # vLLM's CPU kernel would pad such experts, and then can't take new weights for them.
    if (experts := model.sizes(Experts)) and experts.width % (tp if cuda else 32 * tp):
        yield f"{flag} must divide the expert width ({experts.width}){'' if cuda else ' into multiples of 32 on a CPU'}"
    if fp8:
        yield from _broken_fp8_rules(model, flag, tp)


def check_engine_arguments(names: Collection[str]) -> None:
    for name in names:
        if name in RESERVED:
            fix = f"use {RESERVED[name]}" if RESERVED[name] else "the run depends on it"
            raise UserError(f"--vllm-args can't set {name}: {fix}.")
        from vllm import EngineArgs

        if name not in (known := EngineArgs.__dataclass_fields__):
            raise UserError(f"--vllm-args sets {name}, which vLLM's engine does not take.{did_you_mean(name, known)}")
