"""Stand-ins for vLLM's compiled kernels, and for those of its Triton kernels that are too slow to interpret."""

import torch
from torch.nn import functional

from emulator import attention
from emulator.launch import kernel
from emulator.memory import same_memory


def rms_norm(out, x, weight, eps):
    unit = (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)).to(x.dtype)
    out.copy_(unit if weight is None else unit * weight)


def fused_add_rms_norm(x, residual, weight, eps):
    rms_norm(x, residual.add_(x), weight, eps)


def rotary_embedding(positions, query, key, head_size, table, is_neox):
    assert is_neox
    cos, sin = table[positions.flatten(), None].float().chunk(2, -1)
    for x in (query, key):
        rotated = x.view(len(cos), -1, head_size)[..., : table.shape[1]]
        first, second = rotated.float().chunk(2, -1)
        rotated.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))


def silu_and_mul(out, x):
    gate, up = x.float().chunk(2, -1)
    out.copy_(functional.silu(gate) * up)


def relu_squared(out, x):
    out.copy_(x.float().relu().square())


def vocab_parallel_embedding(out, ids, weight, start, stop, _padding, added_start, added_stop):
    assert added_start == added_stop
    held = (ids >= start) & (ids < stop)
    out.zero_()
    out[held] = weight[ids[held].long() - start]


def reshape_and_cache_flash(key, value, key_cache, value_cache, slots, cache_dtype, _key_scale, _value_scale):
    assert cache_dtype == "auto"
    real = slots >= 0
    place = slots[real] // key_cache.shape[1], slots[real] % key_cache.shape[1]
    key_cache[place] = key[: len(slots)][real]
    value_cache[place] = value[: len(slots)][real]


def topk_softmax(weights, experts, _source_rows, logits, renormalize, bias, _is_padding):
    assert bias is None
    best = logits.float().softmax(-1).topk(experts.shape[1])
    weights.copy_(best.values / best.values.sum(-1, keepdim=True) if renormalize else best.values)
    experts.copy_(best.indices)


def moe_align_block_size(chosen, experts, block_size, rows, block_experts, total, *_):
    """Sorts the (token, choice) rows by expert, and pads each expert's to whole blocks."""
    rows.fill_(chosen.numel())
    block_experts.fill_(-1)
    start = 0
    for expert in range(experts):
        mine = (chosen.flatten() == expert).nonzero()[:, 0]
        blocks = -(-len(mine) // block_size)
        rows[start * block_size :][: len(mine)] = mine
        block_experts[start : start + blocks] = expert
        start += blocks
    total.fill_(start * block_size)


def moe_sum(parts, out, *_):
    out.copy_(parts.float().sum(1))


def get_cuda_view_from_cpu_tensor(tensor):
    assert tensor.is_pinned() or not tensor.numel()
    view = same_memory(tensor, torch.device("cuda", torch.cuda.current_device()))
    view.untyped_storage().owner = tensor
    return view


OPERATORS = {
    "_C": (rms_norm, fused_add_rms_norm, rotary_embedding, silu_and_mul, relu_squared, vocab_parallel_embedding),
    "_C_cache_ops": (reshape_and_cache_flash,),
    "_moe_C": (topk_softmax, moe_align_block_size, moe_sum),
}


def install_operators(_module):
    for namespace, functions in OPERATORS.items():
        for function in functions:
            setattr(getattr(torch.ops, namespace), function.__name__, kernel(function))
    torch.ops._C.get_cuda_view_from_cpu_tensor = get_cuda_view_from_cpu_tensor
    torch.ops._C.cutlass_scaled_mm_supports_fp8 = lambda _capability: True
    torch.ops._C.cutlass_scaled_mm_supports_block_fp8 = lambda _capability: True
    torch.ops._C.cutlass_group_gemm_supported = lambda _capability: True
    torch.ops._C.cutlass_scaled_mm_supports_fp4 = lambda _capability: False


@kernel
def unified_attention(q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, causal, **_):
    assert causal and q.dtype == k.dtype
    return attention.paged(q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale)


flash_attn_varlen_func = unified_attention


def get_scheduler_metadata(**_):
    return None


def apply_top_k_top_p_triton(logits, k, p):
    """vLLM's own, in torch. The interpreter can't run the Triton kernel at all."""
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    return apply_top_k_top_p_pytorch(logits, k, p)


triton_reshape_and_cache_flash = kernel(reshape_and_cache_flash)


@kernel
def invoke_fused_moe_triton_kernel(x, weights, out, _x_scale, weight_scale, routing, rows, *rest, **_):
    """`out` is [tokens, top k, columns]. Without `rows`, `block_experts` has the expert of each of its rows."""
    block_experts, total, weighted, top_k, config = rest[:5]
    assert weight_scale is None and x.dtype == weights.dtype
    out = out.view(-1, out.shape[-1])
    experts = block_experts
    if rows is None:
        rows = torch.arange(len(experts))
    else:
        rows = rows[: int(total)].long()
        experts = block_experts.repeat_interleave(config["BLOCK_SIZE_M"])[: len(rows)]
    for expert, weight in enumerate(weights):
        mine = rows[(experts == expert) & (rows < len(out))]
        product = x[mine // top_k].float() @ weight.float().T
        out[mine] = (product * routing.flatten()[mine, None] if weighted else product).to(out.dtype)
