"""Granite MoE: Llama's attention, stacked experts, and four fixed multipliers."""

from dataclasses import replace

from megatron_bridge.architecture import Architecture
from megatron_bridge.blocks import Experts, Layer
from megatron_bridge.families.config import Config
from megatron_bridge.families.llama import attention_of, decoder


def granite_moe(c: Config) -> Architecture:
    experts = Experts(c["hidden_size"], c["intermediate_size"], c["num_local_experts"], c["num_experts_per_tok"])

    def mlp(norm: str, block: str) -> Layer:
        stacked = ("input_linear.weight", "output_linear.weight")
        return experts.layer(norm, f"{block}.block_sparse_moe", "router.layer.weight", stacked)

    return replace(
        decoder(c, replace(attention_of(c), scale=c.get("attention_multiplier", 1.0)), mlp),
        embedding_scale=c.get("embedding_multiplier", 1.0),
        residual_scale=c.get("residual_multiplier", 1.0),
        logit_divisor=c.get("logits_scaling", 1.0),
    )
