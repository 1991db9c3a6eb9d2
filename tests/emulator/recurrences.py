"""The recurrent layers, token by token, in float32 on host tensors. Each function takes one sequence."""

import torch
from torch.nn import functional


def convolve(x, weight, bias, before=None):
    """A causal depthwise convolution and SiLU. `x` is [tokens, channels], and `before` the inputs that precede it."""
    if before is None:
        before = x.new_zeros(weight.shape[1] - 1, x.shape[1])
    windows = torch.cat([before, x]).float().unfold(0, weight.shape[1], 1)
    output = (windows * weight.float()).sum(-1)
    if bias is not None:
        output = output + bias
    return functional.silu(output).to(x.dtype)


def unit_length(x):
    return (x.float() * torch.rsqrt(x.float().square().sum(-1, keepdim=True) + 1e-6)).to(x.dtype)


def delta_rule(query, key, value, log_decay, beta, state=None):
    """The inputs are [tokens, heads, ...], and the state [heads, value size, key size]. Returns the last state too."""
    repeats = value.shape[1] // key.shape[1]
    query = query.float().repeat_interleave(repeats, 1) * key.shape[-1] ** -0.5
    key = key.float().repeat_interleave(repeats, 1)
    if state is None:
        state = torch.zeros(*value.shape[1:], key.shape[-1])
    outputs = []
    for q, k, v, g, b in zip(query, key, value, log_decay.float(), beta, strict=True):
        state = state * g.exp()[:, None, None]
        surprise = v - (state @ k[..., None])[..., 0]
        state = state + (b[:, None] * surprise)[..., None] * k[:, None]
        outputs.append((state @ q[..., None])[..., 0])
    return torch.stack(outputs).to(value.dtype), state


def mamba_scan(x, step, a, b, c, d, state=None):
    """`x` is [tokens, heads, head size], `step` [tokens, heads], and `b` and `c` [tokens, groups, state size]."""
    repeats = x.shape[1] // b.shape[1]
    b = b.float().repeat_interleave(repeats, 1)
    c = c.float().repeat_interleave(repeats, 1)
    if state is None:
        state = torch.zeros(*x.shape[1:], b.shape[-1])
    outputs = []
    for x_now, step_now, b_now, c_now in zip(x.float(), step, b, c, strict=True):
        state = state * (step_now * a).exp()[:, None, None] + (step_now[:, None] * x_now)[..., None] * b_now[:, None]
        outputs.append((state @ c_now[..., None])[..., 0] + d[:, None] * x_now)
    return torch.stack(outputs).to(x.dtype), state


def gated_norm(x, weight, gate, eps, group_size, norm_before_gate):
    gate = 1.0 if gate is None else functional.silu(gate.float())
    groups = (x.float() if norm_before_gate else x * gate).unflatten(-1, (-1, group_size or x.shape[-1]))
    output = (groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + eps)).flatten(-2) * weight
    return (output * gate if norm_before_gate else output).to(x.dtype)
