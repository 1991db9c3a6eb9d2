"""megatron-core's distributed Adam, with its state seen as rectangles of Hugging Face tensors."""

import collections
import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from megatron_bridge.cpu.adapt import cuda_type_names
from megatron_bridge.layout import Shard
from megatron_bridge.options import Adam
from megatron_bridge.policy import Policy
from megatron_bridge.weights.export import export
from megatron_bridge.weights.parts import Parts, load, parts_of
from megatron_bridge.weights.transport import Transport

WEIGHT = "weight"  # the float32 master copy
MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    """Each data-parallel rank keeps the state of one flat slice of the parameters."""

    def __init__(self, policy: Policy, adam: Adam) -> None:
        self.policy, self.adam = policy, adam
        self.updates = 0
        config = OptimizerConfig(
            lr=0.0,
            min_lr=0.0,
            adam_beta1=adam.betas[0],
            adam_beta2=adam.betas[1],
            adam_eps=adam.eps,
            bf16=policy.dtype == torch.bfloat16,
            params_dtype=policy.dtype,
            use_distributed_optimizer=True,
        )
        on_cpu = policy.world.device.type == "cpu"
        with cuda_type_names([p for _, p in policy.parameters]) if on_cpu else contextlib.nullcontext():
            self.chain = get_megatron_optimizer(config, [policy.model], use_gloo_process_groups=False)
        # One for dense parameters and one for experts, where this rank has them.
        self.members = [member for member in self.chain.chained_optimizers if not member.is_stub_optimizer]

        for inner, group in self._groups():
            group["weight_decay"] = adam.weight_decay * group["wd_mult"]
            if "fused" in group:  # torch's Adam; Transformer Engine's always is
                group["fused"] = True
            # State is made now, so that a checkpoint can be read into it and step 1 needs no less memory than step 2.
            for master in group["params"]:
                inner.state[master] = {moment: torch.zeros_like(master) for moment in MOMENTS}
        self._set_updates(0)
        if policy.dtype != torch.float32:
            stored = policy.source.stored
            masters = self.state()[WEIGHT]
            load(policy.source, {box: view for box, view in masters.items() if stored[box.tensor].dtype != "BF16"})

    def _groups(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        return ((member.optimizer, group) for member in self.members for group in member.optimizer.param_groups)

    def _slices(self, copies: bool) -> Iterator[tuple[Shard, Tensor, int, dict[str, Tensor]]]:
        """For each parameter that this rank updates a part of: where that part starts, and its state."""
        for shard, parameter in self.policy.parameters:
            for member in self.members:
                if parameter in member.model_param_gbuf_map and (copies or not shard.copy):
                    state = member._get_main_param_and_optimizer_states(parameter)
                    start = member._get_model_param_range_map(parameter)["param"].start
                    yield shard, parameter, start, {WEIGHT: state["param"], **{m: state[m] for m in MOMENTS}}

    def _set_updates(self, updates: int) -> None:
        self.updates = updates
        for inner, group in self._groups():
            if "fused" in group:
                for master in group["params"]:
                    inner.state[master]["step"] = torch.tensor(float(updates), device=master.device)
            else:
                group["step"] = updates

    def state(self, copies: bool = True) -> dict[str, Parts]:
        """Views of the master weights and the moments. Without copies, all ranks together hold each element once."""
        state: dict[str, Parts] = {kind: {} for kind in (WEIGHT, *MOMENTS)}
        for shard, _, start, tensors in self._slices(copies):
            for kind, tensor in tensors.items():
                state[kind].update(parts_of(shard, tensor, start))
        return state

    def gradients(self) -> Parts:
        """Views of the reduced gradient, for the slices that this rank updates."""
        parts: Parts = {}
        for shard, parameter, start, tensors in self._slices(copies=True):
            gradient = vars(parameter)["main_grad"].view(-1)[start : start + len(tensors[WEIGHT])]
            parts.update(parts_of(shard, gradient, start))
        return parts

    def resume(self, updates: int) -> None:
        """Call after writing into state(): brings the model's parameters in line with the master weights."""
        self._set_updates(updates)
        for member in self.members:
            member._copy_main_params_to_model_params()
        self.policy.model.start_param_sync(force_sync=True)

    def export(self, folder: Path) -> None:
        """Write the model as a Hugging Face folder. Rank 0 is sent the master weights, and holds one file's worth."""
        world, source = self.policy.world, self.policy.source
        masters = self.state(copies=False)[WEIGHT]
        trained = set().union(*world.gather({box.tensor for box in masters}))
        shapes = {name: shape for name, shape in source.architecture.tensors.items() if name in trained}
        tensors = Transport(world, shapes, masters, only_to=0).stream()
        if world.rank == 0:
            export(source, folder, tensors, self.policy.dtype if self.updates else None)
        else:
            collections.deque(tensors, 0)

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Clip the gradient and update, unless it is not finite. Returns its norm before clipping."""
        self.chain.prepare_grads()
        norm = float(self.chain.get_grad_norm())
        if math.isfinite(norm):
            for _, group in self._groups():
                group["lr"] = lr
                if norm > self.adam.max_grad_norm and group["params"]:
                    torch._foreach_mul_([p.grad for p in group["params"]], self.adam.max_grad_norm / (norm + 1e-6))
            self.chain.step_with_ready_grads()
            self.updates += 1
        self.chain.zero_grad()
        return norm
