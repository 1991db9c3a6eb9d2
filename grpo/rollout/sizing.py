"""Settings -> the options of an engine."""

from grpo.config import Settings
from grpo.machine import Machine, rollout_tp
from grpo.planner.engine import serving
from grpo.rollout.options import EngineOptions, engine_dtype
from megatron_bridge.architecture import Architecture

PACKING_PAYS = 32  # new tokens, from which packed weights save more time than the packing takes


def engine_options(
    settings: Settings, model: Architecture, machine: Machine, cache_bytes: int, trains: bool = True
) -> EngineOptions:
    """`cache_bytes` is the memory plan's."""
    libraries, tp = settings.libraries, rollout_tp(settings, machine)
    engine = serving(settings, model, tp, machine.ranks, machine.hardware.kernels)
    return EngineOptions(
        tp=tp,
        dtype=engine_dtype(model, settings.model.dtype),
        max_tokens=settings.longest,
        max_sequences=engine.running_sequences(cache_bytes),
        cache_bytes=cache_bytes,
        sleeps=trains and (machine.cuda if libraries.offload is None else libraries.offload),
        fp8=libraries.rollout_fp8,
        routes=settings.model.router_replay,
        real_weights=not trains,
        packs=not trains or (settings.sampling.max_new_tokens or 0) > PACKING_PAYS,
        stop=settings.sampling.stop,
        extra=libraries.vllm_args,
    )
