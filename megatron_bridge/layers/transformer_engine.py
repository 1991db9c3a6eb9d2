"""Transformer Engine's side of the layers. Imported only where it is installed."""

from typing import Any

import torch
from megatron.core.extensions.transformer_engine import TENorm
from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from transformer_engine.pytorch import DotProductAttention

from megatron_bridge.layers.attention import PackedAttention
from megatron_bridge.layers.context import Context

__all__ = ["FusedAttention", "TENorm", "TESpecProvider"]


class FusedAttention(PackedAttention):
    """All spans in one kernel. megatron-core's wrapper of it has no bottom-right mask for packed sequences."""

    def __init__(self, config: TransformerConfig, softmax_scale: float | None, pg_collection: Any, **_: Any) -> None:
        super().__init__(config, softmax_scale, pg_collection)
        tp = pg_collection.tp.size()
        self.kernel = DotProductAttention(
            config.num_attention_heads // tp,
            config.kv_channels,
            num_gqa_groups=config.num_query_groups // tp,
            qkv_format="thd",
            attention_type="cross",  # as "self", its unfused backend takes the keys to be as many as the queries
            attn_mask_type="padding_causal_bottom_right",
            softmax_scale=softmax_scale,
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        if q.dtype == torch.float32:  # no fused kernel takes it, and the unfused one pads every span to the longest
            return super().attend(q, k, v, context)
        output: Tensor = self.kernel(
            q.contiguous(),
            k.contiguous(),
            v.contiguous(),
            cu_seqlens_q=context.span_query_ends,
            cu_seqlens_kv=context.span_key_ends,
            max_seqlen_q=max(context.batch.span_queries),
            max_seqlen_kv=max(context.batch.span_keys),
        )
        return output
