"""Qwen3-MoE: Qwen3 with experts in place of each MLP."""

from dataclasses import replace

from megatron_bridge.architecture import Architecture
from megatron_bridge.blocks import Experts, Layer
from megatron_bridge.families.config import Config
from megatron_bridge.families.llama import attention_of, decoder

STACKED = ("experts.gate_up_proj", "experts.down_proj")


def qwen3_moe(c: Config) -> Architecture:
    c.require(decoder_sparse_step=1, mlp_only_layers=[])
    experts = Experts(
        c["hidden_size"],
        c["moe_intermediate_size"],
        count=c.get("num_local_experts") or c["num_experts"],
        top_k=c["num_experts_per_tok"],
        renormalize=c.get("norm_topk_prob", False),
    )
    stacked = STACKED if c.has_tensor(STACKED[0]) else None

    def mlp(norm: str, block: str) -> Layer:
        return experts.layer(norm, f"{block}.mlp", "gate.weight", stacked)

    return decoder(c, replace(attention_of(c), qk_norm=True), mlp)
