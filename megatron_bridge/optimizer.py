"""megatron-core's distributed optimizers, with their state seen as rectangles of Hugging Face tensors."""

import collections
import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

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
ADAM_STATE, MUON_STATE = ("exp_avg", "exp_avg_sq"), ("momentum_buffer",)


class _Slice(NamedTuple):
    """The part of a parameter that this rank updates: any flat range under Adam, all or nothing under Muon."""

    shard: Shard
    parameter: torch.nn.Parameter
    start: int
    master: Tensor
    inner: Any  # the torch optimizer that has it


class Optimizer:
    def __init__(self, policy: Policy, adam: Adam) -> None:
        self.policy, self.adam = policy, adam
        options, on_cpu = policy.options, policy.world.device.type == "cpu"
        config = OptimizerConfig(
            optimizer="muon" if options.muon else "adam",
            lr=0.0,
            min_lr=0.0,
            adam_beta1=adam.betas[0],
            adam_beta2=adam.betas[1],
            adam_eps=adam.eps,
            bf16=policy.dtype == torch.bfloat16 or options.muon,  # Muon's wrapper takes float32 too, but only then
            params_dtype=policy.dtype,
            use_distributed_optimizer=True,
            muon_nesterov=True,
            muon_extra_scale_factor=0.2,  # updates as large as Adam's, so that one learning rate serves both
            muon_split_qkv=False,  # whether it can split depends on TP, and the update must not
            muon_fp32_matmul_prec="medium" if policy.dtype == torch.bfloat16 else "highest",
        )
        with cuda_type_names([p for _, p in policy.parameters]) if on_cpu else contextlib.nullcontext():
            self.chain = get_megatron_optimizer(config, [policy.model], use_gloo_process_groups=False)
        self.members = list(_members(self.chain))
        self.slices = list(self._find_slices())

        for group in self._groups():
            group["weight_decay"] = adam.weight_decay * group["wd_mult"]
            if "fused" in group:  # torch's Adam; Transformer Engine's always is
                group["fused"] = True
        for part in self.slices:
            if options.quantize and part.parameter.dtype == torch.float32:
                part.master.data = part.master.clone()  # it is a view of the parameter, which is about to be rounded
            # State is made now, so that a checkpoint can be read into it and step 1 needs no less memory than step 2.
            kinds = ADAM_STATE if "betas" in part.inner.defaults else MUON_STATE
            part.inner.state[part.master] = {kind: torch.zeros_like(part.master) for kind in kinds}
        self._set_updates(0)

        if (
            policy.dtype != torch.float32
        ):  # the masters were copied from parameters that may be narrower than the source
            wide = {name for name, stored in policy.source.stored.items() if stored.dtype != "BF16"}
            load(policy.source, {box: view for box, view in self.state()[WEIGHT].items() if box.tensor in wide})
        policy.quantize()
        if options.keep_reference:
            policy.keep_as_reference()

    def _groups(self) -> Iterator[dict[str, Any]]:
        return (group for member in self.members for group in member.optimizer.param_groups)

    def _find_slices(self) -> Iterator[_Slice]:
        for member in self.members:
            owned = {master for group in member.optimizer.param_groups for master in group["params"]}
            for shard, parameter in self.policy.parameters:
                if parameter in getattr(member, "model_param_gbuf_map", ()):
                    start = member._get_model_param_range_map(parameter)["param"].start
                    group, index = member.model_param_group_index_map[parameter]
                    master = member.optimizer.param_groups[group]["params"][index]
                    yield _Slice(shard, parameter, start, master, member.optimizer)
                elif (master := getattr(parameter, "main_param", parameter)) in owned:
                    yield _Slice(shard, parameter, 0, master, member.optimizer)

    def _set_updates(self, updates: int) -> None:
        """Torch's Adam counts for each tensor, and Transformer Engine's for each group."""
        self.updates = updates
        for part in self.slices:
            if "fused" in part.inner.defaults:
                part.inner.state[part.master]["step"] = torch.tensor(float(updates), device=part.master.device)
        for group in self._groups():
            if "bias_correction" in group:
                group["step"] = updates

    def state(self, copies: bool = True) -> dict[str, Parts]:
        """Views of the master weights and the moments. Without copies, all ranks together hold each element once."""
        state: dict[str, Parts] = {kind: {} for kind in (WEIGHT, *ADAM_STATE, *MUON_STATE)}
        for part in self.slices:
            for kind, tensor in {WEIGHT: part.master, **part.inner.state[part.master]}.items():
                if kind in state and (copies or not part.shard.copy):
                    state[kind].update(parts_of(part.shard, tensor, part.start))
        return state

    def gradients(self) -> Parts:
        """Views of the reduced gradient, for the slices that this rank updates."""
        parts: Parts = {}
        for part in self.slices:
            gradient = vars(part.parameter)["main_grad"].view(-1)[part.start : part.start + part.master.numel()]
            parts.update(parts_of(part.shard, gradient, part.start))
        return parts

    def resume(self, updates: int) -> None:
        """Call after writing into state(): brings the model's parameters in line with the master weights."""
        self._set_updates(updates)
        for member in self.members:
            member._copy_main_params_to_model_params()
        self.policy.model.start_param_sync(force_sync=True)
        self.policy.quantize()

    def export(self, folder: Path) -> None:
        """Write the model as a Hugging Face folder. Rank 0 is sent the master weights, and holds one file's worth."""
        policy, masters = self.policy, self.state(copies=False)[WEIGHT]
        trained = set().union(*policy.world.gather({box.tensor for box in masters}))
        shapes = {name: shape for name, shape in policy.table.tensors.items() if name in trained}
        tensors = Transport(policy.world, shapes, masters, only_to=0).stream()
        if policy.world.rank == 0:
            export(policy.source, folder, tensors, policy.options, updated=self.updates > 0)
        else:
            collections.deque(tensors, 0)

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Clip the gradient and update, unless it is not finite. Returns its norm before clipping."""
        self.chain.prepare_grads()
        norm = float(self.chain.get_grad_norm())
        if math.isfinite(norm):
            if norm > self.adam.max_grad_norm and self.slices:
                gradients: list[Any] = [part.master.grad for part in self.slices]
                torch._foreach_mul_(gradients, self.adam.max_grad_norm / (norm + 1e-6))
            for group in self._groups():
                group["lr"] = lr
            self.chain.step_with_ready_grads()
            self.policy.quantize()
            self.updates += 1
        self.chain.zero_grad()
        return norm


def _members(optimizer: Any) -> Iterator[Any]:
    """One for dense parameters, one for experts, and one for Muon's, where this rank has them."""
    if hasattr(optimizer, "chained_optimizers"):
        for member in optimizer.chained_optimizers:
            yield from _members(member)
    elif not optimizer.is_stub_optimizer:
        yield optimizer
