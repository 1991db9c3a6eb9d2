"""Setting megatron-core up for the libraries that are there, and choosing a model's modules from them."""

import os
from typing import Any, NamedTuple

from megatron.core.models.backends import LocalSpecProvider
from torch import Tensor

from megatron_bridge import patch
from megatron_bridge.kernels import Kernels, cuda_toolkit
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


def _refill(discarded: Tensor, recomputed: Tensor) -> None:
    """Give a discarded output its values back. Every view of it that was saved for backward sees them."""
    values = recomputed.untyped_storage()
    storage = discarded.untyped_storage()
    storage.resize_(values.nbytes())
    storage.copy_(values)


REFILL = patch.Patch(
    "megatron.core.activation_policy.recompute.checkpointing",
    "_get_share_storage",
    lambda: _refill,
    "it compiles C++ in the first backward pass, behind a lock that a killed run leaves for ever",
)


def prepare_libraries(kernels: Kernels) -> None:
    patch.apply([REFILL])
    patch.apply(WITH_TE if kernels.transformer_engine else recurrent.WITHOUT_TE)
    if not kernels.fla:
        patch.apply(recurrent.WITHOUT_FLA)
    if not kernels.mamba_ssm:
        patch.apply(recurrent.WITHOUT_MAMBA_SSM)
    for backend in ("FLASH", "FUSED", "UNFUSED"):
        os.environ.pop(f"NVTE_{backend}_ATTN", None)  # megatron-core sets these, and refuses to find other values
    if kernels.fla and cuda_toolkit() is None:
        os.environ.setdefault("FLA_TILELANG", "0")  # fla prefers TileLang wherever it imports, and that needs nvcc


class Modules(NamedTuple):
    provider: Any  # of linear layers and experts
    norm: Any
    core_attention: Any


def modules_of(kernels: Kernels) -> Modules:
    if kernels.transformer_engine:
        from megatron_bridge.layers import transformer_engine as te

        return Modules(te.TESpecProvider(), te.TENorm, te.FusedAttention)
    return Modules(LocalSpecProvider(), RMSNorm, PackedAttention)
