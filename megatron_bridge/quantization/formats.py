"""Which weights are quantized, and which models and layouts can be. Needs no torch."""

import re
from typing import Literal

from megatron_bridge.errors import UserError
from megatron_bridge.spec.architecture import Architecture
from megatron_bridge.spec.layers.experts import Experts
from megatron_bridge.spec.layout import Layout
from megatron_bridge.spec.table import Weight

Format = Literal["fp8", "nvfp4"]
NVFP4_BLOCK = 16  # neighbours in a row that share a scale


def quantized(weight: Weight) -> bool:
    """The matrices of attention, MLPs and experts. Embeddings, the head, routers and norms are not."""
    return re.search(r"\.linear_\w+\.weight$", weight.name) is not None


def check_quantizable(form: Format, model: Architecture, layout: Layout) -> None:
    weights = [weight for weight in model.layer_weights if quantized(weight)]
    if model.recurrent or any(weight.rows[0].stacked is not None for weight in weights):
        raise UserError(
            "--quantize can't export this family: it has recurrent layers, or stores its experts stacked. "
            "It works for Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE. Leave it out."
        )
    if form == "fp8" and model.first(Experts):
        raise UserError("vLLM can't serve experts with a scale for each row, as --quantize fp8 has. Use nvfp4.")
    for weight in weights if form == "nvfp4" else ():
        columns = weight.shard_shape(layout.tp if weight.expert is None else layout.etp)[1]
        if columns % NVFP4_BLOCK:
            raise UserError(
                f"--quantize nvfp4 scales blocks of {NVFP4_BLOCK} columns, and a rank would have {columns} of "
                f"{weight.rows[0].tensor}. Lower --tp or --etp, or use fp8."
            )


def check_fp8(model: Architecture, layout: Layout) -> None:
    """Transformer Engine's FP8 products need both sides of each rank's matrix to be multiples of 16."""
    for weight in model.layer_weights:
        shape = weight.shard_shape(layout.tp if weight.expert is None else layout.etp)
        if weight.split != "none" and len(shape) == 2 and (shape[0] % 16 or shape[1] % 16):
            raise UserError(
                f"--fp8 needs multiples of 16, and a rank's part of {weight.name} would be {shape[0]} x {shape[1]}. "
                "Lower --tp or --etp, or leave out --fp8."
            )
