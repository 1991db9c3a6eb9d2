"""Stand-ins for the Triton kernels of fla and mamba-ssm, with which megatron-core trains recurrent layers."""

import torch
from torch.nn import functional

from emulator import recurrences
from emulator.launch import Differentiable


def _each_sequence(function, lengths, *inputs):
    """The inputs are [1, tokens, ...]."""
    sequences = zip(*(x[0].split(lengths) for x in inputs), strict=True)
    return torch.cat([function(*sequence) for sequence in sequences])[None]


def _lengths(cu_seqlens):
    assert cu_seqlens.is_cuda
    return cu_seqlens.diff().tolist()


def causal_conv1d(x, weight, bias, activation, cu_seqlens, initial_state, output_final_state):
    assert activation == "silu" and bias is None and initial_state is None and not output_final_state
    lengths = _lengths(cu_seqlens)

    def convolve(x, weight):
        return _each_sequence(lambda sequence: recurrences.convolve(sequence, weight, None), lengths, x)

    return Differentiable.apply(convolve, x, weight), None


def l2norm(x, **_):
    return Differentiable.apply(recurrences.unit_length, x)


def chunk_gated_delta_rule(q, k, v, g, beta, cu_seqlens, initial_state, output_final_state, use_qk_l2norm_in_kernel):
    assert initial_state is None and not output_final_state and not use_qk_l2norm_in_kernel
    lengths = _lengths(cu_seqlens)

    def delta_rule(*inputs):
        return _each_sequence(lambda *sequence: recurrences.delta_rule(*sequence)[0], lengths, *inputs)

    return Differentiable.apply(delta_rule, q, k, v, g, beta), None


def mamba_split_conv1d_scan_combined(given, weight, bias, step_bias, a, *, headdim, ngroups, seq_idx, **options):
    assert seq_idx.is_cuda and seq_idx.dtype == torch.int32 and seq_idx.shape == given.shape[:2]
    lengths = seq_idx[0].unique_consecutive(return_counts=True)[1].tolist()
    heads = len(a)
    inner = heads * headdim
    states = (len(weight) - inner) // 2

    def scan(given, weight, bias, step_bias, a, d):
        def one(sequence):
            gate, x_b_c, step = sequence.split([inner, len(weight), heads], 1)
            x, b, c = recurrences.convolve(x_b_c, weight, bias).split([inner, states, states], 1)
            step = functional.softplus(step.float() + step_bias)
            b = b.unflatten(1, (ngroups, -1))
            c = c.unflatten(1, (ngroups, -1))
            output, _ = recurrences.mamba_scan(x.unflatten(1, (heads, -1)), step, a, b, c, d)
            return output.flatten(1) * functional.silu(gate)

        return _each_sequence(one, lengths, given)

    return Differentiable.apply(scan, given, weight, bias, step_bias, a, options["D"])


def rmsnorm_fn(x, weight, bias, z=None, eps=1e-6, group_size=None, norm_before_gate=True):
    def norm(x, weight, gate=None):
        return recurrences.gated_norm(x, weight, gate, eps, group_size, norm_before_gate)

    assert bias is None
    return Differentiable.apply(norm, x, weight, *([] if z is None else [z]))
