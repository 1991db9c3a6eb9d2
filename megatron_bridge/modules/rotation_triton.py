"""RoPE's rotation as one kernel in each direction. In torch it is seven, and each reads or writes the whole tensor."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_VALUES = 4096  # that one program rotates


@triton.jit
def _rotate(  # type: ignore[no-untyped-def]
    x,
    cos,
    sin,
    out,
    vectors,
    row_stride,
    head_stride,
    direction,
    heads: tl.constexpr,
    head_size: tl.constexpr,
    half: tl.constexpr,
    block_vectors: tl.constexpr,
    block_columns: tl.constexpr,
):
    """A vector is one head of one row. Its columns i and i + half are a pair, and those from 2 half on are copied."""
    vector = (tl.program_id(0) * block_vectors + tl.arange(0, block_vectors)).to(tl.int64)[:, None]
    column = tl.arange(0, block_columns)[None, :]
    row = vector // heads
    inside = (vector < vectors) & (column < head_size)
    rotated = inside & (column < 2 * half)
    first = column < half

    start = x + row * row_stride + vector % heads * head_stride
    own = tl.load(start + column, mask=inside).to(tl.float32)
    partner = tl.load(start + tl.where(first, column + half, column - half), mask=rotated, other=0.0).to(tl.float32)
    angle = row * half + column % half
    cosine = tl.load(cos + angle, mask=rotated, other=0.0).to(tl.float32)
    sine = tl.load(sin + angle, mask=rotated, other=0.0).to(tl.float32) * direction

    result = tl.where(rotated, own * cosine + partner * tl.where(first, -sine, sine), own)
    tl.store(out + vector * head_size + column, result.to(out.dtype.element_ty), mask=inside)


def _launch(x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    if x.stride(-1) != 1:
        x = x.contiguous()
    rows, heads, head_size = x.shape
    out = x.new_empty(x.shape)
    block_columns = triton.next_power_of_2(head_size)
    block_vectors = max(BLOCK_VALUES // block_columns, 1)
    _rotate[(triton.cdiv(rows * heads, block_vectors),)](
        x,
        cos.contiguous(),
        sin.contiguous(),
        out,
        rows * heads,
        x.stride(0),
        x.stride(1),
        direction,
        heads=heads,
        head_size=head_size,
        half=cos.shape[-1],
        block_vectors=block_vectors,
        block_columns=block_columns,
    )
    return out


class _Rotation(torch.autograd.Function):
    """The gradient of a rotation is the gradient, rotated back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _launch(x, cos, sin, direction=1.0)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _launch(d_out, cos, sin, direction=-1.0), None, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x` is [rows, heads, head size], and `cos` and `sin` are [rows, 1, rotated size / 2]."""
    result: Tensor = _Rotation.apply(x, cos, sin)
    return result
