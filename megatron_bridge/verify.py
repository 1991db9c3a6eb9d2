"""Hold a sharded gradient against a whole one that rank 0 has."""

from collections import defaultdict
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_bridge.table import Shape
from megatron_bridge.weights.parts import Parts
from megatron_bridge.world import World


def relative_errors(
    world: World, shapes: Mapping[str, Shape], parts: Parts, reference: Mapping[str, Tensor]
) -> dict[str, float]:
    """|ours - reference| / |reference| for each tensor, over every copy of it; infinite if a part is on no rank."""
    by_tensor = defaultdict(list)
    for box in parts:
        by_tensor[box.tensor].append(box)
    errors = {}
    for name, shape in shapes.items():
        expected = reference[name].float().contiguous() if world.rank == 0 else torch.empty(shape)
        dist.broadcast(expected, 0, world.host_group)
        sums = torch.zeros(3, dtype=torch.float64)
        for box in by_tensor[name]:
            part = expected[box.slices]
            sums += sums.new_tensor([(parts[box].cpu() - part).norm() ** 2, part.norm() ** 2, box.numel])
        dist.all_reduce(sums, group=world.host_group)
        error, size, elements = sums.tolist()
        errors[name] = (error / max(size, 1e-30)) ** 0.5 if elements >= expected.numel() else float("inf")
    return errors
