"""What the layers need to know of a micro-batch.

megatron-core hands one PackedSeqParams to every layer, and hands over the same one when it recomputes the layer.
So nothing here is state of the model, and micro-batches that overlap in a pipeline can't be mixed up.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from megatron_bridge.packing.micro_batch import MicroBatch
from megatron_bridge.packing.sequence import Ids


@dataclass(kw_only=True)
class PackedContext(PackedSeqParams):
    batch: MicroBatch
    rotation: tuple[Tensor, Tensor] | None  # RoPE's cosine and sine, each [rows, 1, rotated size / 2]
    key_rows: Tensor | None
    span_query_ends: Tensor
    span_key_ends: Tensor
    routes: Tensor | None


class Rope:
    """Rotations by position. No table is kept, so memory does not depend on the lengths seen so far."""

    def __init__(self, text_config: Any, head_size: int, device: torch.device) -> None:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        rope = text_config.rope_parameters
        if rope["rope_type"] == "default":
            size = int(head_size * rope.get("partial_rotary_factor", 1.0))
            frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size)
            self.scale = 1.0
        else:
            frequencies, self.scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](text_config)
        self.frequencies = frequencies.to(device)

    def at(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        angles = positions[:, None, None] * self.frequencies
        return (angles.cos() * self.scale).to(dtype), (angles.sin() * self.scale).to(dtype)


def context_of(batch: MicroBatch, rope: Rope | None, device: torch.device, dtype: torch.dtype) -> PackedContext:
    def ends(lengths: list[int]) -> Tensor:
        return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)

    def moved(ids: Ids | None) -> Tensor | None:
        return None if ids is None else torch.as_tensor(ids, device=device)

    sequences = ends(batch.run_lengths)
    longest = max(batch.run_lengths)
    return PackedContext(
        qkv_format="thd",
        cu_seqlens_q=sequences,
        cu_seqlens_kv=sequences,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
        batch=batch,
        rotation=rope.at(torch.as_tensor(batch.positions, device=device), dtype) if rope else None,
        key_rows=moved(batch.key_rows),
        span_query_ends=ends(batch.span_queries),
        span_key_ends=ends(batch.span_keys),
        routes=moved(batch.routes),
    )
