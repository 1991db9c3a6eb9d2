"""Hold a policy against transformers. This is for checks only: transformers never trains."""

import contextlib
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_bridge.packing import Sample
from megatron_bridge.source import Source
from megatron_bridge.table import Shape
from megatron_bridge.weights.parts import Parts
from megatron_bridge.world import World

GPU_KERNELS = ("fla", "causal_conv1d", "mamba_ssm")


@contextlib.contextmanager
def without_gpu_kernels() -> Iterator[None]:
    """As it imports a model, transformers takes these libraries' kernels if it finds them, even to run on a CPU."""
    imported = {name: sys.modules[name] for name in GPU_KERNELS if name in sys.modules}
    sys.modules.update(dict.fromkeys(GPU_KERNELS, None))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in GPU_KERNELS:
            del sys.modules[name]
        sys.modules.update(imported)


@without_gpu_kernels()
def reference(source: Source, samples: Sequence[Sample], weights: Sequence[float]) -> tuple[Tensor, dict[str, Tensor]]:
    """The log-probs, and the gradient of their weighted sum by the checkpoint's names: in float32, on the CPU."""
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    config = source.transformers_config()
    auto = (
        transformers.AutoModelForImageTextToText
        if "text_config" in source.config
        else transformers.AutoModelForCausalLM
    )
    model = auto.from_pretrained(source.folder, config=config, dtype=torch.float32)
    logprobs = []
    for sample, weight in zip(samples, weights, strict=True):
        ids = torch.tensor([*sample.prompt, *sample.completion])
        logits = model(input_ids=ids[None], use_cache=False).logits[0, len(sample.prompt) - 1 : -1]
        chosen = logits.log_softmax(-1).gather(1, ids[len(sample.prompt) :, None])[:, 0]
        (weight * chosen.sum()).backward()
        logprobs.append(chosen.detach())
    gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}
    return torch.cat(logprobs), revert_weight_conversion(model, gradients)


def from_rank_0(world: World, shapes: Mapping[str, Shape], tensors: Mapping[str, Tensor]) -> Callable[[str], Tensor]:
    """Gives every rank one of rank 0's tensors at a time."""

    def fetch(name: str) -> Tensor:
        tensor = tensors[name].contiguous() if world.rank == 0 else torch.empty(shapes[name])
        dist.broadcast(tensor, 0, world.host_group)
        return tensor

    return fetch


def relative_errors(
    world: World, shapes: Mapping[str, Shape], parts: Parts, expected: Callable[[str], Tensor]
) -> dict[str, float]:
    """|ours - expected| / |expected| for each tensor, over every copy of it; infinite if a part is on no rank."""
    by_tensor = defaultdict(list)
    for box in parts:
        by_tensor[box.tensor].append(box)
    sums = torch.zeros(len(shapes), 3, dtype=torch.float64)
    for name, row in zip(shapes, sums, strict=True):
        whole = expected(name)
        for box in by_tensor[name]:
            part = whole[box.slices]
            row += row.new_tensor([(parts[box].cpu() - part).norm() ** 2, part.norm() ** 2, box.numel])
    dist.all_reduce(sums, group=world.host_group)
    return {
        name: (error / max(size, 1e-30)) ** 0.5 if elements >= math.prod(shapes[name]) else math.inf
        for name, (error, size, elements) in zip(shapes, sums.tolist(), strict=True)
    }
