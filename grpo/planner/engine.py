"""The engine's memory on one rank."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from grpo.config import Settings
from grpo.rollout.options import engine_dtype
from megatron_bridge.architecture import Architecture
from megatron_bridge.blocks import Attention, DeltaNet, Experts, Mamba, Mlp
from megatron_bridge.table import Weight

CPU_CACHE_BYTES = 1 << 30
BUCKET_BYTES = {False: 16 << 20, True: 256 << 20}  # of megatron_bridge.weights.transport, on a CPU and on a GPU
PREFILL_TOKENS = {False: 1024, True: 16384}  # that one step of the engine takes; on a GPU, vLLM's default for an H100
BLOCK_TOKENS = 256  # the cache is given out in blocks, so a sequence may take this many more
CPU_BLOCK_TOKENS = 32  # without recurrent state, whose size would set the blocks'
CPU_SEQUENCES = 32  # at once, so that memory does not grow with the samples of a step


class Serving(NamedTuple):
    """Bytes, but for `sequences`."""

    weights: float
    activations: float
    reloading: float  # whole tensors on their way in
    sequence: int  # the cache of one sequence of full length
    sequences: int  # that a replica runs at once, if the cache allows
    least_cache: int
    most_cache: int


def sequences_at_once(settings: Settings, tp: int, ranks: int, cuda: bool) -> int:
    s = settings.sampling
    return min(max(math.ceil(s.prompts_per_step * s.group_size * tp / ranks), 32), 256) if cuda else CPU_SEQUENCES


def _numel(weights: Iterable[Weight], shards: int) -> int:
    return sum(math.prod(weight.shard_shape(shards)) for weight in weights)


def serving(settings: Settings, model: Architecture, tp: int, ranks: int, cuda: bool) -> Serving:
    """vLLM cuts experts by its tensor parallelism too, and never cuts a KV head."""
    size = 4 if engine_dtype(model, settings.model.dtype) == "float32" else 2
    extra = settings.libraries.vllm_args
    in_layers = per_token = state = widest = 0.0
    largest = model.vocab * model.hidden
    layers = {layer.kind: layer for layer in model.layers}
    for kind, count in Counter(layer.kind for layer in model.layers).items():
        in_layers += count * _numel(layers[kind].weights, tp)
        largest = max(largest, _numel(layers[kind].weights, 1))
        match kind:  # `width` is the values that a token has inside the layer at once
            case Attention():
                kv = 2 * math.ceil(kind.kv_heads / tp) * kind.head_size
                in_layers += count * model.hidden * (kv - 2 * kind.kv_heads * kind.head_size / tp)
                per_token += count * kv * size
                width = 4 * kind.heads * kind.head_size / tp + kv
            case Mlp():
                width = 3 * kind.width / tp
            case Experts():
                width = kind.top_k * (3 * kind.width / tp + model.hidden)
            case DeltaNet():
                state += count * 4 * kind.value_heads * kind.key_size * kind.value_size // tp
                width = kind.value_heads * (6 * kind.key_size + 6 * kind.value_size) / tp
            case Mamba():
                state += count * 4 * kind.heads * kind.head_size * kind.state_size // tp
                width = 8 * kind.heads * kind.head_size / tp
        widest = max(widest, width)

    # vLLM pads recurrent state to the size of attention's pages, and those to the state's, so it counts four times.
    block = BLOCK_TOKENS if cuda or model.recurrent else CPU_BLOCK_TOKENS
    sequence = int(per_token * (settings.longest + block) + 4 * state)
    sequences = int(extra.get("max_num_seqs") or sequences_at_once(settings, tp, ranks, cuda))
    least, most = sequence, sequence * (sequences + 1)  # vLLM keeps a block for itself
    if not cuda:
        prompt = min(settings.data.max_prompt_tokens or 0, settings.longest)
        shared = max(prompt - block, 0) * per_token * (not model.recurrent)  # a group's samples have one copy of it
        filled = (sequence - shared) * sequences + shared * math.ceil(sequences / settings.sampling.group_size)
        least, most = 4 * sequence, max(min(int(filled), CPU_CACHE_BYTES), 4 * sequence)
    if given := extra.get("kv_cache_memory_bytes"):
        least = most = int(given)

    tokens = extra.get("max_num_batched_tokens") or max(PREFILL_TOKENS[cuda], 0 if cuda else settings.longest)
    sampling = 4 * 4 * sequences * model.vocab  # float32 logits, log-probs, probabilities and the sampler's noise
    one_table = model.tied and cuda and not model.sizes(Mamba)  # a CPU may pack a tied head, and Nemotron-H never ties
    tables = (1 if one_table else 2) * _numel([model.embedding_weight], tp)
    return Serving(
        weights=in_layers * (1 if settings.libraries.rollout_fp8 else size) + tables * size,
        activations=int(tokens) * (4 * model.hidden + widest) * size + sampling,
        # vLLM holds a layer's whole tensors until it has them all, and then builds its shard beside the old one.
        # An adapter is merged in float32.
        reloading=largest * (size * (1 + 1 / tp) + 4 * bool(settings.model.lora_rank)),
        sequence=sequence,
        sequences=sequences,
        least_cache=least,
        most_cache=most,
    )
