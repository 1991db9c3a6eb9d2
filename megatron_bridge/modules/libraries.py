"""Setting megatron-core up for the libraries that are there, and choosing a model's modules from them."""

import os
from typing import Any, NamedTuple

from megatron.core.models.backends import LocalSpecProvider
from torch import Tensor

from megatron_bridge import patch
from megatron_bridge.modules import recurrent
from megatron_bridge.modules.compile_once import compile_once_patches
from megatron_bridge.modules.embedding import LOOKUP
from megatron_bridge.modules.norm import RMSNorm
from megatron_bridge.modules.packed_attention import PackedAttention
from megatron_bridge.spec.architecture import Architecture
from megatron_bridge.spec.kernels import Kernels, cuda_toolkit, is_installed
from megatron_bridge.spec.layers.delta_net import DeltaNet
from megatron_bridge.spec.layers.mamba import Mamba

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
    patch.apply([REFILL, LOOKUP])
    patch.apply(WITH_TE if kernels.transformer_engine else recurrent.WITHOUT_TE)
    patch.apply(compile_once_patches(kernels))
    if not kernels.fla:
        patch.apply(recurrent.WITHOUT_FLA)
    if not kernels.mamba_ssm:
        patch.apply(recurrent.WITHOUT_MAMBA_SSM)
    for backend in ("FLASH", "FUSED", "UNFUSED"):
        os.environ.pop(f"NVTE_{backend}_ATTN", None)  # megatron-core sets these, and refuses to find other values
    if kernels.fla and cuda_toolkit() is None:
        os.environ.setdefault("FLA_TILELANG", "0")  # fla prefers TileLang wherever it imports, and that needs nvcc


def missing_libraries(kernels: Kernels, model: Architecture) -> list[str]:
    """What to install, for this model to have its fastest kernels."""
    missing = []
    if not kernels.transformer_engine:
        missing.append("transformer-engine")
    if model.first(DeltaNet) and not kernels.fla:
        if is_installed("fla"):
            missing.append("TileLang with a CUDA toolkit at CUDA_HOME, which fla needs on this GPU")
        else:
            missing.append("flash-linear-attention")
    if model.first(Mamba) and not kernels.mamba_ssm:
        missing.append("mamba-ssm")
    return missing


class LibraryModules(NamedTuple):
    provider: Any  # of linear layers and experts
    norm: Any
    core_attention: Any


def modules_of(kernels: Kernels) -> LibraryModules:
    if not kernels.cuda:
        return LibraryModules(LocalSpecProvider(), RMSNorm, PackedAttention)
    from megatron_bridge.modules.norm_triton import FusedRMSNorm

    if not kernels.transformer_engine:
        return LibraryModules(LocalSpecProvider(), FusedRMSNorm, PackedAttention)
    from megatron_bridge.modules import transformer_engine as te

    return LibraryModules(te.TESpecProvider(), FusedRMSNorm, te.FusedAttention)
