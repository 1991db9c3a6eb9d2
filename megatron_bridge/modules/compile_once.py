"""Patches with which the libraries' Triton kernels compile once for a model, and not again as micro-batches vary.

Triton compiles a kernel anew for each value of a constexpr argument. It also specializes on whether each integer is 1
or a multiple of 16, and on whether each pointer is aligned to 16 bytes. On a cluster, all ranks then wait for one.
"""

import functools
import inspect
import pkgutil

import torch

from megatron_bridge.patch import Patch
from megatron_bridge.spec.kernels import Kernels

# By the module that launches a kernel and by the kernel's name: the arguments that it is not to be specialized on.
type VaryingArguments = dict[str, dict[str, list[str]]]

_CONVOLUTION = "fla.modules.conv.triton.ops"
_L2_NORM = "fla.modules.l2norm"

# These take NB, the number of tokens in units of 1,024 or more. They never read it, but are tuned for each value.
KERNELS_WITH_BLOCK_COUNT = {
    _CONVOLUTION: ["causal_conv1d_fwd_kernel", "causal_conv1d_bwd_kernel"],
    _L2_NORM: ["l2norm_fwd_kernel", "l2norm_bwd_kernel"],
}

# The gates `s` and `beta` have one number for each head, so a tree scan's slices of them may lie at any address.
FLA_ARGUMENTS: VaryingArguments = {
    _CONVOLUTION: {
        "causal_conv1d_fwd_kernel": ["T", "stride_x_n"],
        "causal_conv1d_bwd_kernel": ["T", "stride_x_n"],
    },
    "fla.ops.utils.cumsum": {"chunk_local_cumsum_scalar_kernel": ["T", "s"]},
    "fla.ops.gated_delta_rule.chunk_fwd": {"chunk_gated_delta_rule_fwd_kkt_solve_kernel": ["T", "beta"]},
    "fla.ops.gated_delta_rule.wy_fast": {
        "recompute_w_u_fwd_kernel": ["T", "beta"],
        "prepare_wy_repr_bwd_kernel": ["T", "beta"],
    },
}

# Each kernel has some of these. The activations' own strides stay specialized, since wide loads depend on that.
_SIZES = ["batch", "seqlen", "nchunks", "nheads_per_program"]
_SIZES += ["stride_seq_idx_batch", "stride_dD_batch", "stride_dD_csize"]
MAMBA_SSM_ARGUMENTS: VaryingArguments = {
    "mamba_ssm.ops.triton.ssd_bmm": {"_bmm_chunk_fwd_kernel": _SIZES, "_bmm_chunk_bwd_kernel": _SIZES},
    "mamba_ssm.ops.triton.ssd_chunk_scan": {
        "_chunk_scan_fwd_kernel": _SIZES,
        "_chunk_scan_bwd_dz_kernel": _SIZES,
        "_chunk_scan_bwd_dstates_kernel": _SIZES,
        "_chunk_scan_bwd_dc_kernel": _SIZES,
        "_chunk_scan_bwd_dcb_kernel": _SIZES,
        "_chunk_scan_bwd_ddAcs_stable_kernel": _SIZES,
    },
    "mamba_ssm.ops.triton.ssd_chunk_state": {
        "_chunk_cumsum_fwd_kernel": [*_SIZES, "stride_dt_batch"],
        "_chunk_cumsum_bwd_kernel": [*_SIZES, "stride_dt_batch", "stride_ddt_batch"],
        "_chunk_state_fwd_kernel": _SIZES,
        "_chunk_state_bwd_db_kernel": _SIZES,
    },
    "mamba_ssm.ops.triton.ssd_combined": {"_chunk_scan_chunk_state_bwd_dx_kernel": _SIZES},
    "mamba_ssm.ops.triton.ssd_state_passing": {
        "_state_passing_fwd_kernel": _SIZES,
        "_state_passing_bwd_kernel": _SIZES,
    },
    "mamba_ssm.ops.triton.layernorm_gated": {
        "_layer_norm_fwd_1pass_kernel": ["M"],
        "_layer_norm_bwd_kernel": ["M", "rows_per_program"],
    },
}

MEGATRON_ARGUMENTS: VaryingArguments = {
    "megatron.core.fusions.fused_swiglu_triton": {"_fwd_kernel_mr": ["n_rows"], "_bwd_kernel_mr": ["n_rows"]},
}

TRANSFORMER_ENGINE_ARGUMENTS: VaryingArguments = {
    "transformer_engine.pytorch.triton.permutation": {
        "_row_id_map_pass_1_kernel": ["num_tokens"],
        "_row_id_map_pass_2_kernel": ["num_tokens"],
        "_permute_kernel": ["num_tokens", "num_out_tokens"],
    },
}


@functools.cache  # a kernel that is built again has lost what it had compiled
def compile_once_patches(kernels: Kernels) -> list[Patch]:
    """Returns the patches for the libraries that are in use, in the order in which they must be applied."""
    patches = []
    if kernels.cuda:
        patches += _unspecialized(MEGATRON_ARGUMENTS)
    if kernels.transformer_engine:
        patches += _unspecialized(TRANSFORMER_ENGINE_ARGUMENTS)
    if kernels.mamba_ssm:
        patches += _unspecialized(MAMBA_SSM_ARGUMENTS)
    if kernels.fla:
        patches += _unspecialized(FLA_ARGUMENTS)
        patches += _with_one_block_count()
        patches.append(_l2_norm_outside_graphs())
    return patches


def _unspecialized(table: VaryingArguments) -> list[Patch]:
    return [_jit_again(module, name, arguments) for module in table for name, arguments in table[module].items()]


def _jit_again(module: str, name: str, arguments: list[str]) -> Patch:
    """Replaces the JIT function inside the kernel's heuristics and autotuner, each of which holds the next as `fn`."""
    import triton

    path = [name]
    kernel = pkgutil.resolve_name(f"{module}:{name}")
    while not inspect.isfunction(kernel.fn):
        path.append("fn")
        kernel = kernel.fn
    *outer, attribute = path
    return Patch(
        f"{module}:{'.'.join(outer)}",
        attribute,
        triton.jit(kernel.fn, do_not_specialize=arguments),
        "it compiles again whenever one of these arguments becomes, or stops being, 1 or a multiple of 16",
    )


def _with_one_block_count() -> list[Patch]:
    import triton

    pin = triton.heuristics({"NB": lambda _arguments: 1})
    patches = []
    for module, names in KERNELS_WITH_BLOCK_COUNT.items():
        for name in names:
            kernel = pkgutil.resolve_name(f"{module}:{name}")
            patches.append(Patch(module, name, pin(kernel), "it compiles all its configs again for each NB"))
    return patches


def _l2_norm_outside_graphs() -> Patch:
    return Patch(
        "megatron.core.ssm.gated_delta_net.common",
        "l2norm",
        torch.compiler.disable(pkgutil.resolve_name(f"{_L2_NORM}:l2norm")),
        "it is called under torch.compile, which would hand its kernels to Inductor, to be compiled for each graph",
    )
