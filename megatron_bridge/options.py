"""How a model is built and trained, apart from its layout. Needs no torch."""

import dataclasses
import importlib.util
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from megatron_bridge.errors import UserError, did_you_mean
from megatron_bridge.lora.factors import Lora, is_adapter
from megatron_bridge.quantization.formats import Format
from megatron_bridge.spec.architecture import Architecture
from megatron_bridge.spec.layout import Layout

VALUE_BYTES = {"float32": 4, "bfloat16": 2}


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    dtype: Literal["float32", "bfloat16"] = "float32"
    recompute: Literal["none", "selective", "full"] = "none"
    micro_batch_tokens: int = 2048  # on one rank: a micro-batch holds cp times as many
    share_prompts: bool = True
    freeze_router: bool = False
    fp8: bool = False
    lora: Lora | None = None
    quantize: Format | None = None
    muon: bool = False  # for the matrices inside the layers; all else is Adam's
    entropy_gradient: bool = False  # the loss may depend on the entropy
    megatron: Mapping[str, Any] = field(default_factory=dict)  # fields of TransformerConfig

    @property
    def value_bytes(self) -> int:
        return VALUE_BYTES[self.dtype]

    def weight_table(self, model: Architecture) -> Architecture:
        """The model with all its parameters, the adapters too."""
        return self.lora.added_to(model) if self.lora else model

    def shares_prefixes(self, model: Architecture, layout: Layout) -> bool:
        """Whether what sequences begin with in common goes through the model once."""
        return self.share_prompts and layout.cp == 1 and not model.recurrent

    def trains(self, parameter: str) -> bool:
        if self.lora:
            return is_adapter(parameter)
        return not (self.freeze_router and parameter.endswith("router.weight"))


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    """Adam's. Muon shares the weight decay and the clipping."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0  # decoupled, and only of matrices
    max_grad_norm: float = 1.0


# Fields of TransformerConfig that follow from the model or from a flag.
_FIXED = re.compile(
    r".*_parallel(_size)?|num_(layers|attention_heads|query_groups|moe_experts)|.*hidden_size|kv_channels|recompute_.*"
    r"|.*_dropout|params_dtype|bf16|fp16|fp8|calculate_per_token_loss|variable_seq_lengths|moe_router_topk"
)


def check_dispatcher(fields: Mapping[str, Any]) -> None:
    """megatron-core would ask for DeepEP only once the engine is built."""
    is_flex = fields.get("moe_token_dispatcher_type") == "flex" or fields.get("moe_enable_deepep")
    backend = fields.get("moe_flex_dispatcher_backend", "deepep")
    if is_flex and backend == "deepep" and not importlib.util.find_spec("deep_ep"):
        raise UserError(
            "--megatron-args asks for the flex dispatcher, which needs DeepEP, and that is not installed. "
            "Use the Docker image, run scripts/install_deepep.sh, or leave the setting out."
        )


def check_megatron_fields(names: Collection[str]) -> None:
    if not names:
        return
    from megatron.core.transformer import TransformerConfig

    known = {field.name for field in dataclasses.fields(TransformerConfig)}
    for name in names:
        if name not in known:
            raise UserError(f"--megatron-args sets {name}, which TransformerConfig lacks.{did_you_mean(name, known)}")
        if _FIXED.fullmatch(name):
            raise UserError(f"--megatron-args can't set {name}: it follows from the model or from a flag. See --help.")
