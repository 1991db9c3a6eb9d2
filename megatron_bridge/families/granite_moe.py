"""Granite MoE: Llama's attention, stacked experts, and four fixed multipliers."""

from dataclasses import replace

from megatron_bridge.families.hf_config import HfConfig
from megatron_bridge.families.llama import attention_of, decoder, head_size_error
from megatron_bridge.spec.architecture import Architecture
from megatron_bridge.spec.layers.experts import Experts


def granite_moe(config: HfConfig) -> Architecture:
    config.require(layer_types=[])  # with any, vLLM would add attention sinks
    attention = replace(attention_of(config), scale=config.get("attention_multiplier", 1.0))
    experts = Experts(
        hidden=config["hidden_size"],
        width=config["intermediate_size"],
        count=config["num_local_experts"],
        top_k=config["num_experts_per_tok"],
        router="router.layer.weight",
        stacked=("input_linear.weight", "output_linear.weight"),
    )
    model = decoder(config, attention, experts, mlp_name="block_sparse_moe")
    return replace(
        model,
        context=config.within_window(model.context),
        engine_error=head_size_error(config),
        embedding_scale=config.get("embedding_multiplier", 1.0),
        residual_scale=config.get("residual_multiplier", 1.0),
        logit_divisor=config.get("logits_scaling", 1.0),
    )
