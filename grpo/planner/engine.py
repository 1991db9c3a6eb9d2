"""The engine's memory on one rank."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from grpo.config import Settings
from grpo.planner.cache import NULL_BLOCKS, Blocks, gpu_blocks, state_bytes, token_bytes
from grpo.rollout.options import caches_prefixes, engine_dtype
from megatron_bridge.architecture import Architecture
from megatron_bridge.blocks import Attention, DeltaNet, Experts, Mamba, Mlp
from megatron_bridge.kernels import HOPPER, Kernels
from megatron_bridge.table import Weight

CPU_CACHE_BYTES = 1 << 30
BUCKET_BYTES = {False: 16 << 20, True: 256 << 20}  # of megatron_bridge.weights.transport, on a CPU and on a GPU
PREFILL_TOKENS = {False: 1024, True: 16384}  # that one step of the engine takes; on a GPU, vLLM's default for an H100
CPU_BLOCK_TOKENS = 32  # the cache is given out in blocks, so a sequence may take this many more
CPU_RECURRENT_BLOCK_TOKENS = 256
CPU_SEQUENCES = 32  # at once, so that memory does not grow with the samples of a step
LEAST_GPU_SEQUENCES = 32
MOST_GPU_SEQUENCES = 1024  # vLLM's own limit on an H100


class Serving(NamedTuple):
    """Bytes, but for `sequences`."""

    weights: float
    activations: float
    reloading: float  # whole tensors on their way in
    sequence: int  # the cache of one sequence of full length
    sequences: int  # that a replica runs at once, if the cache allows
    least_cache: int
    most_cache: int
    blocks: Blocks | None = None  # of a GPU's cache

    def running_sequences(self, cache_bytes: int) -> int:
        """No more than the cache can start. vLLM refuses a hybrid model with more sequences than blocks."""
        if self.blocks is None:
            return self.sequences
        return max(min(self.sequences, self.blocks.sequences_in(cache_bytes, tokens=1)), 1)

    def cached_sequences(self, cache_bytes: int) -> int:
        """Those of full length that the cache holds at once."""
        if self.blocks is not None:
            cache_bytes -= NULL_BLOCKS * self.blocks.bytes
        return min(cache_bytes // self.sequence, self.sequences)


def _sequences_wanted(settings: Settings, tp: int, ranks: int, cuda: bool) -> int:
    if given := settings.libraries.vllm_args.get("max_num_seqs"):
        return int(given)
    if not cuda:
        return CPU_SEQUENCES
    samples = settings.sampling.prompts_per_step * settings.sampling.group_size
    of_replica = math.ceil(samples * tp / ranks)
    return min(max(of_replica, LEAST_GPU_SEQUENCES), MOST_GPU_SEQUENCES)


def _cpu_cache(settings: Settings, model: Architecture, tp: int, size: int, sequences: int) -> tuple[int, int]:
    """The bytes of one sequence of full length, and of all that run at once."""
    per_token = sum(token_bytes(layer.kind, tp, size) for layer in model.layers)
    state = sum(state_bytes(layer.kind, tp, size) for layer in model.layers)
    # vLLM pads recurrent state to the size of attention's pages, and those to the state's, so it counts four times.
    block = CPU_RECURRENT_BLOCK_TOKENS if model.recurrent else CPU_BLOCK_TOKENS
    sequence = per_token * (settings.longest + block) + 4 * state
    shared = 0  # a group's samples have one copy of it
    if not model.recurrent:
        prompt = min(settings.data.max_prompt_tokens or 0, settings.longest)
        shared = max(prompt - block, 0) * per_token
    groups = math.ceil(sequences / settings.sampling.group_size)
    return sequence, (sequence - shared) * sequences + shared * groups


def _largest_in_transit(settings: Settings, model: Architecture, kernels: Kernels) -> int:
    """Elements: of one tensor where the weight sync overwrites the engine in place, and else of a whole layer."""
    largest = model.vocab * model.hidden
    has_triton_experts = kernels.capability <= HOPPER  # on later GPUs, vLLM lays them out for FlashInfer
    in_place = kernels.cuda and has_triton_experts and not settings.libraries.rollout_fp8
    for layer in {layer.kind: layer for layer in model.layers}.values():
        if in_place:
            largest = max(largest, *(math.prod(weight.rows[0].shape) for weight in layer.weights))
        else:
            largest = max(largest, _numel(layer.weights, 1))
    return largest


def _numel(weights: Iterable[Weight], shards: int) -> int:
    return sum(math.prod(weight.shard_shape(shards)) for weight in weights)


def serving(settings: Settings, model: Architecture, tp: int, ranks: int, kernels: Kernels) -> Serving:
    """vLLM cuts experts by its tensor parallelism too, and never cuts a KV head."""
    size = 4 if engine_dtype(model, settings.model.dtype) == "float32" else 2
    extra = settings.libraries.vllm_args
    cuda = kernels.cuda
    in_layers = widest = 0.0
    layers = {layer.kind: layer for layer in model.layers}
    for kind, count in Counter(layer.kind for layer in model.layers).items():
        in_layers += count * _numel(layers[kind].weights, tp)
        match kind:  # `width` is the values that a token has inside the layer at once
            case Attention():
                kv = 2 * math.ceil(kind.kv_heads / tp) * kind.head_size
                in_layers += count * model.hidden * (kv - 2 * kind.kv_heads * kind.head_size / tp)
                width = 4 * kind.heads * kind.head_size / tp + kv
            case Mlp():
                width = 3 * kind.width / tp
            case Experts():
                width = kind.top_k * (3 * kind.width / tp + model.hidden)
            case DeltaNet():
                width = kind.value_heads * (6 * kind.key_size + 6 * kind.value_size) / tp
            case Mamba():
                width = 8 * kind.heads * kind.head_size / tp
        widest = max(widest, width)

    sequences = _sequences_wanted(settings, tp, ranks, cuda)
    blocks = None
    if cuda:
        prefixes = extra.get("enable_prefix_caching", caches_prefixes(model, settings.model.router_replay, cuda))
        blocks = gpu_blocks(model, tp, size, prefixes)
        sequence = blocks.of_sequence(settings.longest) * blocks.bytes
        least = blocks.bytes_for(1, settings.longest)
        most = blocks.bytes_for(sequences, settings.longest)
    else:
        sequence, filled = _cpu_cache(settings, model, tp, size, sequences)
        least = 4 * sequence
        most = max(min(filled, CPU_CACHE_BYTES), least)
    if given := extra.get("kv_cache_memory_bytes"):
        least = most = int(given)

    tokens = extra.get("max_num_batched_tokens") or max(PREFILL_TOKENS[cuda], 0 if cuda else settings.longest)
    sampling = 4 * 4 * sequences * model.vocab  # float32 logits, log-probs, probabilities and the sampler's noise
    one_table = model.tied and cuda and not model.sizes(Mamba)  # a CPU may pack a tied head, and Nemotron-H never ties
    tables = (1 if one_table else 2) * _numel([model.embedding_weight], tp)
    largest = _largest_in_transit(settings, model, kernels)
    return Serving(
        weights=in_layers * (1 if settings.libraries.rollout_fp8 else size) + tables * size,
        activations=int(tokens) * (4 * model.hidden + widest) * size + sampling,
        # What is in transit is whole, and beside it lies a shard. An adapter is merged in float32.
        reloading=largest * (size * (1 + 1 / tp) + 4 * bool(settings.model.lora_rank)),
        sequence=sequence,
        sequences=sequences,
        least_cache=least,
        most_cache=most,
        blocks=blocks,
    )
