"""Qwen3.5, dense and MoE: gated delta nets between gated attention. The vision tower and MTP are carried."""

from dataclasses import replace

from megatron_bridge.architecture import Architecture
from megatron_bridge.blocks import DeltaNet, Experts, Layer, Mlp
from megatron_bridge.families.config import Config
from megatron_bridge.families.llama import attention_of
from megatron_bridge.families.qwen3_moe import STACKED


def qwen3_5(c: Config) -> Architecture:
    c.require(hidden_act="silu", attn_output_gate=True, mlp_only_layers=[])
    hidden = c["hidden_size"]
    nested = c.has_tensor("language_model.norm.weight") if c.tensors else "text_config" in c.whole
    model = "model.language_model" if nested else "model"
    attention = replace(attention_of(c, head_size=256), qk_norm=True, gated=True)
    delta_net = DeltaNet(
        hidden,
        c["linear_num_key_heads"],
        c["linear_key_head_dim"],
        c["linear_num_value_heads"],
        c["linear_value_head_dim"],
        c["linear_conv_kernel_dim"],
    )
    stacked = None if f"{model}.layers.0.mlp.experts.0.up_proj.weight" in c.tensors else STACKED

    def mixer(i: int, block: str) -> Layer:
        full = (i + 1) % c.get("full_attention_interval", 4) == 0
        if c["layer_types"][i] == "full_attention" if c.get("layer_types") else full:
            return attention.layer(f"{block}.input_layernorm", f"{block}.self_attn")
        return delta_net.layer(f"{block}.input_layernorm", f"{block}.linear_attn")

    def mlp(block: str) -> Layer:
        norm = f"{block}.post_attention_layernorm"
        if "moe" not in c.whole["model_type"]:
            return Mlp(hidden, c["intermediate_size"]).layer(norm, f"{block}.mlp")
        sizes = c["moe_intermediate_size"], c["num_experts"], c["num_experts_per_tok"]
        experts = Experts(hidden, *sizes, shared_width=c["shared_expert_intermediate_size"])
        return experts.layer(norm, f"{block}.mlp", "gate.weight", stacked)

    names = [f"{model}.layers.{i}" for i in range(c["num_hidden_layers"])]
    return Architecture(
        hidden=hidden,
        vocab=c["vocab_size"],
        context=c.rope_context(),
        norm_eps=c.get("rms_norm_eps", 1e-6),
        tied=bool(c.whole.get("tie_word_embeddings") or c.get("tie_word_embeddings")),
        blocks=tuple((mixer(i, block), mlp(block)) for i, block in enumerate(names)),
        embedding=f"{model}.embed_tokens.weight",
        final_norm=f"{model}.norm.weight",
        carried=("model.visual.", "mtp."),
        zero_centered_norms=True,
    )
