"""The engine and the trainer take turns on the device, and the engine starts each turn with the latest weights."""

import logging

import torch

from grpo.rollout.engine import Engine
from grpo.run.phases import Phases
from megatron_bridge.offload import Parking
from megatron_bridge.optimizer import Optimizer

log = logging.getLogger(__name__)

GROWTH_GIB = 1.0


class Turns:
    """Starts in the trainer's turn, so an engine that sleeps must be asleep. Asking for the current turn is free."""

    def __init__(self, engine: Engine, optimizer: Optimizer, phases: Phases) -> None:
        self.engine, self.phases, policy = engine, phases, optimizer.policy
        self.world, self.policy = policy.world, policy
        self.offload = engine.options.sleeps
        parameters = [parameter for _, parameter in policy.parameters]
        self.parameters = Parking(parameters)
        self.gradients = Parking((vars(p)["main_grad"] for p in parameters if p.requires_grad), keep_values=False)
        self.state = Parking(
            (view for parts in optimizer.state().values() for view in parts.values()), but_not=parameters
        )
        self.lent = Parking(engine.spare_memory(), keep_values=False)  # to the trainer's activations
        self.engines_turn = False
        self.left_after_sleep: list[float] = []

    def to_engine(self) -> None:
        if self.engines_turn:
            return
        with self.phases("swap"):
            self.lent.fetch()
            if self.offload:
                self._park(self.gradients, self.state)
                self.engine.wake("weights")
            self.engine.load_weights(self.policy.tensors())
            if self.offload:
                self._park(self.parameters)
                self.engine.wake("kv_cache")
        self.engines_turn = True
        self.phases.add(
            {f"swap/{route}_gib": size / 2**30 for route, size in self.policy.transport.bytes_by_route.items()}
        )
        self._record("memory/device_to_engine_gib")

    def to_trainer(self) -> None:
        if self.engines_turn:
            with self.phases("swap"):
                if self.offload:
                    self.engine.sleep()
                    self._watch(self._record("memory/device_after_sleep_gib"))
                    for parking in (self.parameters, self.state, self.gradients):
                        parking.fetch()
                self.lent.park()
        self.engines_turn = False
        self._record("memory/device_to_trainer_gib")

    def _park(self, *parkings: Parking) -> None:
        for parking in parkings:
            parking.park()
        torch.cuda.empty_cache()  # vLLM takes its memory from the driver, not from torch's cache

    def _record(self, name: str) -> float:
        """All that is in use on the device, by torch or not."""
        if self.world.device.type != "cuda":
            return 0.0
        free, total = torch.cuda.mem_get_info(self.world.device)
        self.phases.add({name: (total - free) / 2**30})
        return (total - free) / 2**30

    def _watch(self, left: float) -> None:
        # The first step makes communicators and workspaces that stay, so the second is the one to compare with.
        self.left_after_sleep.append(max(self.world.gather(left)))
        if len(self.left_after_sleep) > 2:
            now, level = self.left_after_sleep.pop(), self.left_after_sleep[1]
            if now > level + GROWTH_GIB:
                log.warning("Device memory left after the engine sleeps has grown from %.1f to %.1f GiB.", level, now)
                self.left_after_sleep[1] = now
