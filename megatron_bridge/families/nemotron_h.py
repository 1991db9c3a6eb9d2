"""Nemotron-H: Mamba 2, attention and squared-ReLU MLPs in any order, with no position embedding."""

from dataclasses import replace

from megatron_bridge.errors import UserError
from megatron_bridge.families.hf_config import HfConfig
from megatron_bridge.families.llama import attention_of, mlp_of
from megatron_bridge.spec.architecture import Architecture
from megatron_bridge.spec.layers.base import LayerSpec
from megatron_bridge.spec.layers.mamba import Mamba


def nemotron_h(config: HfConfig) -> Architecture:
    config.require(mlp_hidden_act="relu2", mamba_hidden_act="silu", use_conv_bias=True, use_bias=False, mlp_bias=False)
    config.require(tie_word_embeddings=False)  # neither transformers nor vLLM would tie them
    # Older names, which transformers would prefer.
    config.require(mamba_n_groups=config["n_groups"], mamba_d_conv=config["conv_kernel"], mamba_conv_bias=True)
    mamba = Mamba(
        hidden=config["hidden_size"],
        heads=config["mamba_num_heads"],
        head_size=config["mamba_head_dim"],
        groups=config["n_groups"],
        state_size=config["ssm_state_size"],
        kernel=config["conv_kernel"],
    )
    kinds: dict[str, LayerSpec] = {
        **dict.fromkeys(("M", "mamba", "linear_attention"), mamba),
        **dict.fromkeys(("*", "attention", "full_attention"), attention_of(config, default_head_size=128)),
        **dict.fromkeys(("-", "mlp"), replace(mlp_of(config), gated=False)),
    }
    pattern = config.get("layer_types") or config.get("layers_block_type") or config["hybrid_override_pattern"]
    if set(pattern) - set(kinds):
        raise UserError(
            "Nemotron-H with expert layers is not supported. Use a dense one, such as Nemotron-Nano-12B-v2."
        )
    root = "model" if "model.norm_f.weight" in config.tensors else "backbone"
    blocks = []
    for number, kind in enumerate(pattern):
        block = f"{root}.layers.{number}"
        blocks.append((kinds[kind].named(norm=f"{block}.norm", mixer=f"{block}.mixer"),))
    return Architecture(
        hidden=config["hidden_size"],
        vocab=config["vocab_size"],
        context=config.within_window(config["max_position_embeddings"]),
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
        tied=False,
        blocks=tuple(blocks),
        embedding=f"{root}.embeddings.weight",
        final_norm=f"{root}.norm_f.weight",
        carried=("mtp.",),
        rope=False,
    )
