"""Nemotron-H: Mamba 2, attention and squared-ReLU MLPs in any order, with no position embedding."""

from megatron_bridge.architecture import Architecture
from megatron_bridge.blocks import Attention, Mamba, Mlp
from megatron_bridge.errors import UserError
from megatron_bridge.families.config import Config
from megatron_bridge.families.llama import attention_of


def nemotron_h(c: Config) -> Architecture:
    c.require(mlp_hidden_act="relu2", mamba_hidden_act="silu", use_conv_bias=True, use_bias=False, mlp_bias=False)
    hidden = c["hidden_size"]
    sizes = (c[key] for key in ("mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel"))
    kinds: dict[str, Attention | Mamba | Mlp] = {
        **dict.fromkeys(("M", "mamba", "linear_attention"), Mamba(hidden, *sizes)),
        **dict.fromkeys(("*", "attention", "full_attention"), attention_of(c, head_size=128)),
        **dict.fromkeys(("-", "mlp"), Mlp(hidden, c["intermediate_size"], gated=False)),
    }
    pattern = c.get("layers_block_type") or c["hybrid_override_pattern"]
    if set(pattern) - set(kinds):
        raise UserError(
            "Nemotron-H with expert layers is not supported. Use a dense one, such as Nemotron-Nano-12B-v2."
        )
    model = "model" if "model.norm_f.weight" in c.tensors else "backbone"
    blocks = tuple(
        (kinds[kind].layer(f"{model}.layers.{i}.norm", f"{model}.layers.{i}.mixer"),) for i, kind in enumerate(pattern)
    )
    return Architecture(
        hidden=hidden,
        vocab=c["vocab_size"],
        context=c["max_position_embeddings"],
        norm_eps=c.get("layer_norm_epsilon", 1e-5),
        tied=c.get("tie_word_embeddings", False),
        blocks=blocks,
        embedding=f"{model}.embeddings.weight",
        final_norm=f"{model}.norm_f.weight",
        carried=("mtp.",),
        rope=False,
    )
