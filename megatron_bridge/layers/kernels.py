"""Which libraries' kernels a model is built from."""

import importlib.util
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.models.backends import LocalSpecProvider

from megatron_bridge import patch
from megatron_bridge.architecture import Architecture
from megatron_bridge.blocks import DeltaNet, Mamba
from megatron_bridge.layers import recurrent
from megatron_bridge.layers.attention import PackedAttention
from megatron_bridge.layers.norm import RMSNorm

WITH_TE = (
    patch.Patch(
        "megatron.core.tensor_parallel.layers",
        "_grad_accum_fusion_available",
        True,
        "the head refuses to be built without Apex, though only its weight is used; Transformer Engine needs no Apex",
    ),
)


@dataclass(frozen=True)
class Kernels:
    """Torch's own kernels stand in for each library that is missing."""

    transformer_engine: bool = False
    fla: bool = False
    mamba_ssm: bool = False

    @staticmethod
    def available(device: torch.device) -> "Kernels":
        def has(*modules: str) -> bool:
            return device.type == "cuda" and all(importlib.util.find_spec(module) for module in modules)

        return Kernels(has("transformer_engine"), has("fla"), has("mamba_ssm", "causal_conv1d"))

    def missing_for(self, model: Architecture) -> list[str]:
        """The libraries that this model would use if they were there."""
        missing = {
            "transformer-engine": not self.transformer_engine,
            "flash-linear-attention": model.sizes(DeltaNet) and not self.fla,
            "mamba-ssm": model.sizes(Mamba) and not self.mamba_ssm,
        }
        return [name for name, is_missing in missing.items() if is_missing]

    def install_stand_ins(self) -> None:
        patch.apply(WITH_TE if self.transformer_engine else recurrent.WITHOUT_TE)
        patch.apply(() if self.fla else recurrent.WITHOUT_FLA)
        patch.apply(() if self.mamba_ssm else recurrent.WITHOUT_MAMBA_SSM)

    def modules(self) -> tuple[Any, Any, Any]:
        """The provider of linear layers and experts, the norm, and the core attention."""
        if self.transformer_engine:
            from megatron_bridge.layers import transformer_engine as te

            return te.TESpecProvider(), te.TENorm, te.FusedAttention
        return LocalSpecProvider(), RMSNorm, PackedAttention
