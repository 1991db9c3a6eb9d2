"""The ranks and devices that this program was started on."""

import os
from dataclasses import dataclass
from pathlib import Path

from grpo.config import Settings
from grpo.planner.admit import hardware_here
from grpo.planner.plan import Hardware
from megatron_bridge.errors import UserError


@dataclass(frozen=True)
class Machine:
    ranks: int
    ranks_per_node: int
    gpus: int  # of this node
    gpu_memory: int = 0  # bytes of the smallest

    @staticmethod
    def here() -> "Machine":
        gpus, memory, local = 0, 0, int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists():  # spares a CPU the wait for torch
            import torch

            gpus = torch.cuda.device_count()
            used = range(min(gpus, local))
            memory = min((torch.cuda.get_device_properties(i).total_memory for i in used), default=0)
        machine = Machine(int(os.environ.get("WORLD_SIZE", 1)), local, gpus, memory)
        if 0 < gpus < machine.ranks_per_node:
            raise UserError(
                f"This node has {gpus} GPUs and {machine.ranks_per_node} ranks. Use --nproc-per-node {gpus}."
            )
        return machine

    @property
    def cuda(self) -> bool:
        return self.gpus > 0

    @property
    def hardware(self) -> Hardware:
        return hardware_here(self.ranks_per_node, self.gpu_memory)


def rollout_tp(settings: Settings, machine: Machine) -> int:
    return settings.layout.rollout_tp or (settings.layout.tp if machine.cuda else 1)
