"""Attention over a packed micro-batch.

Shared prompts and context parallelism are one problem: a span of queries attends to a list of keys that ends with
its own. So both gather keys and values by an index, and make one causal call that is aligned bottom-right.
"""

import inspect
from typing import Any, cast

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from megatron_bridge.modules.context import PackedContext

CAUSAL_WINDOW = (-1, 0)  # any number of keys to the left, and none to the right; FlashAttention aligns it bottom-right
LARGEST_FLASH_HEAD = 256
# torch 2.11 takes fewer KV heads than query heads without being told, and has no such argument.
GROUPED_QUERIES: dict[str, Any] = {}
if "enable_gqa" in inspect.signature(varlen_attn).parameters:
    GROUPED_QUERIES["enable_gqa"] = True


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if x.is_cuda:
        from megatron_bridge.modules import rotation_triton

        return rotation_triton.rotate(x, cos, sin)
    half = cos.shape[-1]
    a, b, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)


def has_flash_kernel(q: Tensor) -> bool:
    """A CPU has none, and no variable-length kernel takes float32."""
    head_size = q.shape[-1]
    if not q.is_cuda or q.dtype == torch.float32:
        return False
    return (
        head_size % 8 == 0 and head_size <= LARGEST_FLASH_HEAD and torch.cuda.get_device_capability(q.device) >= (8, 0)
    )


class PackedAttention(torch.nn.Module):
    def __init__(self, config: TransformerConfig, softmax_scale: float | None, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self.scale = softmax_scale
        self.cp_group = pg_collection.cp

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, _mask: None, packed_seq_params: PackedContext, **_: Any
    ) -> Tensor:
        """[rows, heads, head size] -> [rows, heads x head size]"""
        context = packed_seq_params
        if context.rotation is not None:
            q = _rotate(q, *context.rotation)
            k = _rotate(k, *context.rotation)
        if context.key_rows is not None:
            kv = torch.stack([k, v], dim=1)
            if self.cp_group.size() > 1:
                kv = gather_from_sequence_parallel_region(kv, group=self.cp_group)
            k, v = kv.index_select(0, context.key_rows).unbind(1)
        return self.attend(q, k, v, context).flatten(1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: PackedContext) -> Tensor:
        if has_flash_kernel(q):
            return self._attend_at_once(q, k, v, context)
        return self._attend_span_by_span(q, k, v, context)

    def _attend_at_once(self, q: Tensor, k: Tensor, v: Tensor, context: PackedContext) -> Tensor:
        output = varlen_attn(
            q.contiguous(),
            k.contiguous(),
            v.contiguous(),
            context.span_query_ends,
            context.span_key_ends,
            max(context.batch.span_queries),
            max(context.batch.span_keys),
            scale=self.scale,
            window_size=CAUSAL_WINDOW,
            **GROUPED_QUERIES,
        )
        return cast(Tensor, output)

    def _attend_span_by_span(self, q: Tensor, k: Tensor, v: Tensor, context: PackedContext) -> Tensor:
        queries = context.batch.span_queries
        keys = context.batch.span_keys
        outputs = []
        for span in zip(q.split(queries), k.split(keys), v.split(keys), strict=True):
            query, key, value = (x.transpose(0, 1)[None] for x in span)
            mask = None if len(span[0]) == len(span[1]) else causal_lower_right(len(span[0]), len(span[1]))
            output = scaled_dot_product_attention(
                query, key, value, mask, is_causal=mask is None, scale=self.scale, enable_gqa=True
            )
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)
