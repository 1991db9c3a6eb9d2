"""RMSNorm on a GPU, as one kernel in each direction.

Transformer Engine's builds an operation fuser in Python at every call, and is slow on vectors as short as a head's.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_bridge.modules.norm import RMSNorm
from megatron_bridge.modules.triton_blocks import block_shape

BACKWARD_PROGRAMS = 1024  # at most: each takes many blocks in turn, and leaves one partial sum of the gain's gradient
VALUES_PER_WARP = 512


@triton.jit(do_not_specialize=["vectors"])
def _normalize(  # type: ignore[no-untyped-def]
    x,
    weight,
    out,
    inverse_rms,
    vectors,
    eps,
    gain_offset,
    size: tl.constexpr,
    block_vectors: tl.constexpr,
    block_columns: tl.constexpr,
):
    vector = (tl.program_id(0) * block_vectors + tl.arange(0, block_vectors)).to(tl.int64)[:, None]
    column = tl.arange(0, block_columns)[None, :]
    inside = (vector < vectors) & (column < size)
    place = vector * size + column

    values = tl.load(x + place, mask=inside, other=0.0).to(tl.float32)
    gain = tl.load(weight + column, mask=column < size, other=0.0).to(tl.float32) + gain_offset
    scale = tl.rsqrt(tl.sum(values * values, 1)[:, None] / size + eps)
    tl.store(inverse_rms + vector, scale, mask=vector < vectors)
    tl.store(out + place, (values * scale * gain).to(out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["vectors"])
def _normalize_backward(  # type: ignore[no-untyped-def]
    d_out,
    x,
    weight,
    inverse_rms,
    d_x,
    d_gain_parts,
    vectors,
    gain_offset,
    size: tl.constexpr,
    block_vectors: tl.constexpr,
    block_columns: tl.constexpr,
):
    program = tl.program_id(0)
    column = tl.arange(0, block_columns)[None, :]
    gain = tl.load(weight + column, mask=column < size, other=0.0).to(tl.float32) + gain_offset
    d_gain = tl.zeros((block_vectors, block_columns), tl.float32)
    for first in range(program * block_vectors, vectors, tl.num_programs(0) * block_vectors):
        vector = (first + tl.arange(0, block_vectors)).to(tl.int64)[:, None]
        inside = (vector < vectors) & (column < size)
        place = vector * size + column

        scale = tl.load(inverse_rms + vector, mask=vector < vectors, other=0.0)
        unit = tl.load(x + place, mask=inside, other=0.0).to(tl.float32) * scale
        gradient = tl.load(d_out + place, mask=inside, other=0.0).to(tl.float32)
        d_gain += gradient * unit
        d_unit = gradient * gain
        along_unit = tl.sum(d_unit * unit, 1)[:, None] / size
        tl.store(d_x + place, ((d_unit - unit * along_unit) * scale).to(d_x.dtype.element_ty), mask=inside)
    tl.store(d_gain_parts + program * size + column, tl.sum(d_gain, 0)[None, :], mask=column < size)


class _FusedNormalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, norm: "FusedRMSNorm") -> Tensor:
        vectors = x.numel() // norm.size
        out = torch.empty_like(x)
        inverse_rms = x.new_empty(vectors, dtype=torch.float32)
        ctx.blocks = math.ceil(vectors / norm.block_vectors)
        _normalize[(ctx.blocks,)](
            x, weight, out, inverse_rms, vectors, norm.eps, norm.gain_offset, **norm.kernel_options
        )
        ctx.save_for_backward(x, weight, inverse_rms)
        ctx.norm = norm
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, inverse_rms = ctx.saved_tensors
        norm = ctx.norm
        vectors = inverse_rms.numel()
        programs = min(ctx.blocks, BACKWARD_PROGRAMS)
        d_x = torch.empty_like(x)
        d_gain_parts = inverse_rms.new_empty(programs, norm.size)
        _normalize_backward[(programs,)](
            d_out.contiguous(),
            x,
            weight,
            inverse_rms,
            d_x,
            d_gain_parts,
            vectors,
            norm.gain_offset,
            **norm.kernel_options,
        )
        if not ctx.needs_input_grad[1]:
            return d_x, None, None
        return d_x, d_gain_parts.sum(0).to(weight.dtype), None


class FusedRMSNorm(RMSNorm):
    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(config, hidden_size, eps)
        self.size = hidden_size
        self.gain_offset = float(self.zero_centered)
        self.block_vectors, block_columns = block_shape(hidden_size)
        self.kernel_options = dict(
            size=hidden_size,
            block_vectors=self.block_vectors,
            block_columns=block_columns,
            num_warps=min(self.block_vectors * block_columns // VALUES_PER_WARP, 32),
        )

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = _FusedNormalize.apply(x.contiguous(), self.weight, self)
        return result
