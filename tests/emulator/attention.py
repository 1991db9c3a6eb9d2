"""Attention in plain torch, on host tensors. It stands in for the kernels of cuDNN, FlashAttention and vLLM."""

import itertools

import torch

from emulator.launch import gradients


def causal(query, key, value, scale, bottom_right=True):
    """One sequence, as [tokens, heads, head size]."""
    offset = len(key) - len(query) if bottom_right else 0
    mask = torch.ones(len(query), len(key), dtype=torch.bool).tril(offset)
    inputs = [x.float().transpose(0, 1) for x in (query, key, value)]
    output = torch.nn.functional.scaled_dot_product_attention(*inputs, mask, scale=scale, enable_gqa=True)
    return output.transpose(0, 1).to(query.dtype)


def packed(query, key, value, query_ends, key_ends, longest_query, longest_key, scale, bottom_right=True):
    """Sequences one after the other. It checks what the compiled kernels take on trust."""
    assert query.dtype == key.dtype == value.dtype != torch.float32
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    assert query_ends.dtype == key_ends.dtype == torch.int32
    assert query_ends.diff().max() <= longest_query and key_ends.diff().max() <= longest_key
    queries = query.split(query_ends.diff().tolist())
    keys = key.split(key_ends.diff().tolist())
    values = value.split(key_ends.diff().tolist())
    return torch.cat([causal(*inputs, scale, bottom_right) for inputs in zip(queries, keys, values, strict=True)])


def paged(query, key_cache, value_cache, out, query_ends, key_counts, block_table, scale):
    """The caches are [blocks, block size, heads, head size]."""
    block_size = key_cache.shape[1]
    for request, (start, stop) in enumerate(itertools.pairwise(query_ends.tolist())):
        if start < stop:
            positions = torch.arange(key_counts[request])
            slots = block_table[request, positions // block_size].long(), positions % block_size
            out[start:stop] = causal(query[start:stop], key_cache[slots], value_cache[slots], scale)
    return out


def flash_forward(
    query, key, value, query_ends, key_ends, longest_query, longest_key, dropout, is_causal, *_, **options
):
    """FlashAttention aligns its causal mask bottom-right."""
    assert is_causal and not dropout and query.shape[-1] <= 256 and query.shape[-1] % 8 == 0
    output = packed(query, key, value, query_ends, key_ends, longest_query, longest_key, options.get("scale"))
    unused = torch.zeros(2, dtype=torch.uint64)
    return output, torch.zeros(query.shape[1], len(query)), unused, unused.clone(), query.new_empty(0)


def flash_backward(output_gradient, query, key, value, _output, _log_sums, *sizes, **options):
    return tuple(
        gradients(
            lambda *inputs: packed(*inputs, *sizes[:4], options.get("scale")), (query, key, value), output_gradient
        )
    )
