"""The ranks and devices that this program was started on."""

import ctypes
import os
from dataclasses import dataclass

from grpo.config import Settings
from grpo.planner.admit import hardware_here
from grpo.planner.plan import Hardware
from megatron_bridge.errors import UserError
from megatron_bridge.kernels import HOPPER, Capability


def _has_cuda_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


@dataclass(frozen=True)
class Machine:
    ranks: int
    ranks_per_node: int
    gpus: int  # of this node
    gpu_memory: int = 0  # bytes of the smallest
    gpu_capability: Capability = HOPPER  # of the oldest

    @staticmethod
    def here() -> "Machine":
        ranks = int(os.environ.get("WORLD_SIZE", 1))
        ranks_per_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if not _has_cuda_driver():  # spares a CPU the wait for torch
            return Machine(ranks, ranks_per_node, gpus=0)
        import torch

        gpus = torch.cuda.device_count()
        if not gpus:
            return Machine(ranks, ranks_per_node, gpus=0)
        if gpus < ranks_per_node:
            raise UserError(f"This node has {gpus} GPUs and {ranks_per_node} ranks. Use --nproc-per-node {gpus}.")
        used = [torch.cuda.get_device_properties(index) for index in range(ranks_per_node)]
        memory = min(gpu.total_memory for gpu in used)
        capability = min((gpu.major, gpu.minor) for gpu in used)
        return Machine(ranks, ranks_per_node, gpus, memory, capability)

    @property
    def cuda(self) -> bool:
        return self.gpus > 0

    @property
    def hardware(self) -> Hardware:
        return hardware_here(self.ranks_per_node, self.gpu_memory, self.gpu_capability)


def rollout_tp(settings: Settings, machine: Machine) -> int:
    return settings.layout.rollout_tp or (settings.layout.tp if machine.cuda else 1)
