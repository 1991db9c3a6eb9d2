"""Settings -> the options of an engine."""

import math

from grpo.config import Settings
from grpo.launch import Machine, rollout_tp
from grpo.rollout.options import EngineOptions, engine_dtype
from megatron_bridge.architecture import Architecture
from megatron_bridge.blocks import Attention, DeltaNet, Mamba

CPU_CACHE_BYTES = 1 << 30


def engine_options(settings: Settings, model: Architecture, machine: Machine, trains: bool = True) -> EngineOptions:
    s, libraries, tp = settings.sampling, settings.libraries, rollout_tp(settings, machine)
    dtype = engine_dtype(model, settings.model.dtype)
    tokens = settings.longest
    sequences = min(max(math.ceil(s.prompts_per_step * s.group_size * tp / machine.ranks), 32), 256)
    per_token = state = 0
    for layer in model.layers:
        match layer.kind:
            case Attention() as a:
                per_token += 2 * math.ceil(a.kv_heads / tp) * a.head_size * (4 if dtype == "float32" else 2)
            case DeltaNet() as d:
                state += 8 * d.value_heads * d.key_size * d.value_size // tp
            case Mamba() as m:
                state += 8 * m.heads * m.head_size * m.state_size // tp
    one = per_token * (tokens + 256) + 2 * state
    return EngineOptions(
        tp=tp,
        dtype=dtype,
        max_tokens=tokens,
        max_sequences=sequences,
        cache_bytes=None if machine.cuda else max(min(one * sequences, CPU_CACHE_BYTES), 4 * one),
        sleeps=trains and (machine.cuda if libraries.offload is None else libraries.offload),
        fp8=libraries.rollout_fp8,
        routes=settings.model.router_replay,
        real_weights=not trains,
        stop=s.stop,
        extra=libraries.vllm_args,
    )
