"""How a policy is built and trained, apart from its layout. Needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from megatron_bridge.formats import Format
from megatron_bridge.lora import Lora, is_adapter


@dataclass(frozen=True)
class Options:
    dtype: Literal["float32", "bfloat16"] = "float32"
    recompute: Literal["none", "selective", "full"] = "none"
    micro_batch_tokens: int = 2048  # on one rank: a micro-batch holds cp times as many
    share_prompts: bool = True
    freeze_router: bool = False
    fp8: bool = False
    lora: Lora | None = None
    quantize: Format | None = None
    muon: bool = False  # for the matrices inside the layers; all else is Adam's
    keep_reference: bool = False  # the starting weights stay available, for a KL term
    megatron: Mapping[str, Any] = field(default_factory=dict)  # fields of TransformerConfig

    def trains(self, parameter: str) -> bool:
        if self.lora:
            return is_adapter(parameter)
        return not (self.freeze_router and parameter.endswith("router.weight"))


@dataclass(frozen=True)
class Adam:
    """Muon shares the weight decay and the clipping."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0  # decoupled, and only of matrices
    max_grad_norm: float = 1.0
