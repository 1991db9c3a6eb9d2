"""How a policy is built and trained, apart from its layout. Needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Options:
    dtype: Literal["float32", "bfloat16"] = "float32"
    recompute: Literal["none", "selective", "full"] = "none"
    micro_batch_tokens: int = 2048  # on one rank: a micro-batch holds cp times as many
    share_prompts: bool = True
    freeze_router: bool = False
    fp8: bool = False
    megatron: Mapping[str, Any] = field(default_factory=dict)  # fields of TransformerConfig


@dataclass(frozen=True)
class Adam:
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0  # decoupled, and only of matrices
    max_grad_norm: float = 1.0
