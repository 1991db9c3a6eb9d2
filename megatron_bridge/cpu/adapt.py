"""Run megatron-core on a CPU.

Its modules get a `torch` of their own in which "cuda" means the CPU. The real module stays as it is, so transformers
and vLLM neither see these changes nor undo them.
"""

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from megatron_bridge import patch
from megatron_bridge.patch import Patch


def _copy_of(module: types.ModuleType) -> Any:
    copy = types.ModuleType(module.__name__)
    vars(copy).update(vars(module))
    return copy


megatron_torch = _copy_of(torch)
megatron_torch.cuda = _copy_of(torch.cuda)
megatron_torch.distributed = _copy_of(dist)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def make(*args: Any, device: Any = None, **kwargs: Any) -> torch.Tensor:
        return factory(*args, device="cpu" if device == "cuda" else device, **kwargs)

    return make


class _Stream:
    """And its own events. A CPU's work is done when the call returns."""

    def wait_stream(self, other: object) -> None: ...

    def synchronize(self) -> None: ...

    def record_event(self) -> "_Stream":
        return self


def _to_host(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def _all_gather(parts: list[torch.Tensor], own: torch.Tensor, group: dist.ProcessGroup) -> None:
    parts[group.rank()].copy_(own)
    for rank, part in enumerate(parts):
        dist.broadcast(part, group=group, group_src=rank)


_groups: dict[tuple[int, ...], Any] = {}


def _new_group(ranks: list[int], **options: Any) -> Any:
    """A rank issues its collectives from one thread, in the same order as its peers, so roles can share a group."""
    if tuple(ranks) not in _groups:
        _groups[tuple(ranks)] = dist.new_group(ranks, **options)
    return _groups[tuple(ranks)]


def forget_groups() -> None:
    """Those of an earlier layout, which megatron-core has dropped."""
    _groups.clear()


def _unless_alone(collective: Callable[..., Any]) -> Callable[..., Any]:
    """For a collective that works in place, and so leaves a group of one as it was."""

    def run(output: torch.Tensor, given: torch.Tensor, *, group: dist.ProcessGroup, **options: Any) -> Any:
        return collective(output, given, group=group, **options) if group.size() > 1 else None

    return run


_TORCH = f"{__name__}:megatron_torch"
_CUDA = f"{_TORCH}.cuda"
_RANDOM = "megatron.core.tensor_parallel.random"

PATCHES = (
    Patch(_CUDA, "current_device", lambda: "cpu", "tensors are made on it"),
    Patch(_CUDA, "synchronize", lambda: None, "pipeline sends wait for the device"),
    Patch(_CUDA, "is_current_stream_capturing", lambda: False, "DDP asks before it reduces"),
    Patch(_CUDA, "Stream", _Stream, "the MoE dispatcher copies on a side stream"),
    Patch(_CUDA, "current_stream", _Stream, "the same"),
    Patch(_CUDA, "stream", contextlib.nullcontext, "the same"),
    Patch(_CUDA, "get_rng_state", torch.get_rng_state, "the RNG tracker is seeded (there is no dropout)"),
    Patch(_RANDOM, "_get_cuda_rng_state", lambda **_: torch.get_rng_state(), "recomputation saves the RNG state"),
    Patch(_RANDOM, "_set_cuda_rng_state", lambda state, **_: torch.set_rng_state(state), "and restores it"),
    Patch(_TORCH, "zeros", _on_cpu(torch.zeros), 'device="cuda" is hard-coded'),
    Patch(_TORCH, "tensor", _on_cpu(torch.tensor), "the same"),
    Patch(f"{_TORCH}.distributed", "all_gather", _all_gather, "ETP gathers parts of unequal length, and gloo can't"),
    Patch(
        f"{_TORCH}.distributed",
        "new_group",
        _new_group,
        "it makes dozens of groups of the same ranks, and each of gloo's has a thread that keeps waking up",
    ),
    Patch("torch:Tensor", "cuda", lambda tensor: tensor, "tied embeddings are synchronized there; a method, so global"),
    Patch(
        "megatron.core.transformer.moe.token_dispatcher",
        "maybe_move_tensor_to_cpu",
        _to_host,
        "split sizes become numpy arrays only if they were CUDA tensors",
    ),
)

# torch 2.11 has these two only under their old names, which later versions deprecate.
_all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

_BUFFERS = "megatron.core.distributed.param_and_grad_buffer"
SAVINGS = (
    Patch(_BUFFERS, "dist_all_gather_func", _unless_alone(_all_gather_single), "gloo would copy all parameters"),
    Patch(_BUFFERS, "dist_reduce_scatter_func", _unless_alone(_reduce_scatter_single), "and all gradients"),
)


def adapt() -> None:
    """Call once the parts of megatron-core that will run are imported, and before its groups are made."""
    patch.apply(PATCHES + SAVINGS)
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core") and vars(module).get("torch") is torch:
            vars(module)["torch"] = megatron_torch
    # megatron-core wraps small functions in torch.compile, which on a CPU needs a compiler and minutes.
    torch.compiler.set_stance("force_eager")


@contextlib.contextmanager
def cuda_type_names(parameters: list[torch.nn.Parameter]) -> Iterator[None]:
    """While the distributed optimizer is built: it sorts parameters by names such as torch.cuda.FloatTensor."""
    for parameter in parameters:
        name = parameter.type().replace("torch.", "torch.cuda.")
        vars(parameter)["type"] = lambda name=name: name
    try:
        yield
    finally:
        for parameter in parameters:
            del vars(parameter)["type"]
