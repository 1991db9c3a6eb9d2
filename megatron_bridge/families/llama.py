"""Llama, and the dense families that differ from it only in attention: Mistral, Qwen2 and Qwen3."""

from collections.abc import Callable
from dataclasses import replace

from megatron_bridge.architecture import Architecture
from megatron_bridge.blocks import Attention, Layer, Mlp
from megatron_bridge.families.config import Config


def attention_of(c: Config, head_size: int | None = None) -> Attention:
    c.require(attention_bias=False, use_sliding_window=False)
    hidden, heads = c["hidden_size"], c["num_attention_heads"]
    return Attention(
        hidden, heads, c.get("num_key_value_heads", heads), c.get("head_dim", head_size or hidden // heads)
    )


def decoder(c: Config, attention: Attention, mlp: Callable[[str, str], Layer] | None = None) -> Architecture:
    """Blocks of attention and an MLP, under Llama's names. `mlp` is given its norm's name and its block's."""
    c.require(hidden_act="silu", mlp_bias=False)

    def dense(norm: str, block: str) -> Layer:
        return Mlp(c["hidden_size"], c["intermediate_size"]).layer(norm, f"{block}.mlp")

    blocks = tuple(
        (
            attention.layer(f"{block}.input_layernorm", f"{block}.self_attn"),
            (mlp or dense)(f"{block}.post_attention_layernorm", block),
        )
        for block in (f"model.layers.{i}" for i in range(c["num_hidden_layers"]))
    )
    return Architecture(
        hidden=c["hidden_size"],
        vocab=c["vocab_size"],
        context=c.rope_context(),
        norm_eps=c.get("rms_norm_eps", 1e-6),
        tied=c.get("tie_word_embeddings", False),
        blocks=blocks,
    )


def llama(c: Config) -> Architecture:
    return decoder(c, attention_of(c))


def mistral(c: Config) -> Architecture:
    model = llama(c)
    # Within one window, sliding attention is full attention. A missing key means 4,096, and null means no window.
    return replace(model, context=min(model.context, c.text.get("sliding_window", 4096) or model.context))


def qwen2(c: Config) -> Architecture:
    return decoder(c, replace(attention_of(c), qkv_bias=True))


def qwen3(c: Config) -> Architecture:
    return decoder(c, replace(attention_of(c, head_size=128), qk_norm=True))
