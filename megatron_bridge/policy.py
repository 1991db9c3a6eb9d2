"""This rank's part of a model: log-probs of completions, and the gradient of a loss on them."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from megatron_bridge import packing, patch, tables
from megatron_bridge.blocks import Attention, Experts
from megatron_bridge.cpu.adapt import adapt
from megatron_bridge.dispatch import uses_deep_ep
from megatron_bridge.flops import forward_flops
from megatron_bridge.formats import Format, quantized
from megatron_bridge.kernels import Kernels
from megatron_bridge.layers.adapter import Adapters
from megatron_bridge.layers.context import Rope, context_of
from megatron_bridge.layers.libraries import prepare_libraries
from megatron_bridge.layout import Layout, Place
from megatron_bridge.logprobs import head_scores
from megatron_bridge.lora import is_adapter
from megatron_bridge.model import build_model, match_parameters, transformer_config, wrap_in_ddp
from megatron_bridge.muon import enable_muon
from megatron_bridge.offload import host_copies
from megatron_bridge.options import Options
from megatron_bridge.packing import MicroBatch, Sample
from megatron_bridge.quantize import fake_quantized, weight_range
from megatron_bridge.source import Source
from megatron_bridge.table import Weight
from megatron_bridge.weights.merge import merged
from megatron_bridge.weights.parts import Parts, load, parts_of
from megatron_bridge.weights.transport import Transport
from megatron_bridge.world import World


class Distribution(NamedTuple):
    """The distribution that log-probs are taken in, which should be the sampler's."""

    temperature: float = 1.0
    vocab: int | None = None  # only ids below this count; None for all of the model's


class Scores(NamedTuple):
    """Of one micro-batch: whole completions, one after the other, under any layout."""

    samples: list[int]  # positions in the list that the policy was given; may be empty
    logprobs: Tensor  # [completion tokens]
    entropy: Tensor


# The loss's share for a micro-batch, and figures. Both are summed over all micro-batches on all ranks.
Loss = Callable[[Scores], tuple[Tensor, dict[str, Tensor]]]


def start_groups(layout: Layout, world: World, has_experts: bool) -> Place:
    """Make megatron-core's process groups, in place of any earlier ones."""
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.etp if has_experts else None,
        distributed_timeout_minutes=world.timeout.total_seconds() / 60,
        create_gloo_process_groups=False,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)  # required, though nothing in the model is random
    return Place(
        parallel_state.get_tensor_model_parallel_rank(),
        parallel_state.get_pipeline_model_parallel_rank(),
        parallel_state.get_expert_model_parallel_rank(),
        parallel_state.get_expert_tensor_parallel_rank(),
    )


class Policy:
    """Every method is collective: all ranks call it, with the same arguments."""

    def __init__(self, source: Source, world: World, layout: Layout, options: Options) -> None:
        self.source, self.world, self.layout, self.options = source, world, layout, options
        self.dtype: torch.dtype = getattr(torch, options.dtype)
        self.kernels = _kernels_of(world.device)
        prepare_libraries(self.kernels)
        patch.apply([tables.LOOKUP])
        if options.muon:
            enable_muon()
        if world.device.type == "cpu":
            adapt()
        model = source.architecture
        self.shares_prompts = options.share_prompts and layout.cp == 1 and not model.recurrent
        self.rope = _rope(source, world.device)

        self.place = start_groups(layout, world, model.sizes(Experts) is not None)
        ranks_per_node = len(world.nodes[0])
        self.deep_ep = all(world.gather(uses_deep_ep(model, layout, options.dtype, ranks_per_node, self.kernels)))
        config = transformer_config(model, layout, options, self.kernels, self.deep_ep)
        built = build_model(model, layout, self.place, config, self.kernels).to(world.device)
        self.table = options.lora.added_to(model) if options.lora else model
        shards = layout.shards(self.table, self.place)
        self.adapters = Adapters(built, shards, options.lora, world.device) if options.lora else None
        self.parameters = match_parameters(built, shards)
        for shard, parameter in self.parameters:
            parameter.data = torch.zeros_like(parameter, dtype=torch.float32 if shard.weight.float32 else self.dtype)
            parameter.requires_grad = options.trains(shard.name)
            if shard.name.endswith(("router.weight", "gate_weight")):
                vars(parameter)["use_muon"] = False  # their rows are separate classifiers
            if shard.weight.expert is not None:
                # Reduce over the experts' own replicas. megatron-core would only do so if EP is above 1.
                vars(parameter)["allreduce"] = False
        self.model = wrap_in_ddp(built, config, options.muon, overlap=world.size > 1)

        load(source, {box: view for box, view in self.weights().items() if not is_adapter(box.tensor)})
        if self.adapters:
            self.adapters.initialize()
        self.ranges = [
            (parameter, weight_range(options.quantize, parameter, _sharing_a_range(options.quantize, shard.weight)))
            for shard, parameter in self.parameters
            if options.quantize and quantized(shard.weight)
        ]
        self.flops = 0  # of all ranks, since the caller last reset it
        self.reference: list[Tensor] = []  # on the host

    @torch.no_grad()
    def quantize(self) -> None:
        """Round the parameters to what --quantize can represent."""
        if self.options.quantize:
            for parameter, largest in self.ranges:
                parameter.copy_(fake_quantized(self.options.quantize, parameter, largest))

    def keep_as_reference(self) -> None:
        """Under LoRA the base model is the reference, and there is nothing to keep."""
        if not self.adapters:
            self.reference = host_copies([parameter for _, parameter in self.parameters])

    @contextlib.contextmanager
    def as_reference(self) -> Iterator[None]:
        """The reference takes the policy's place, so it costs no device memory."""

        def exchange() -> None:
            if self.adapters:
                self.adapters.enabled = not self.adapters.enabled
                return
            for (_, parameter), other in zip(self.parameters, self.reference, strict=True):
                mine = parameter.detach().clone()
                parameter.data.copy_(other, non_blocking=True)
                other.copy_(mine, non_blocking=True)

        exchange()
        yield
        exchange()

    @functools.cached_property
    def transport(self) -> Transport:
        return Transport(self.world, self.table.tensors, self.weights())

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The whole model on every rank, one Hugging Face tensor at a time."""
        stream, lora = self.transport.stream(), self.options.lora
        return merged(self.source.architecture, lora, stream) if lora else stream

    def weights(self) -> Parts:
        """Views of this rank's parameters."""
        return {box: view for shard, parameter in self.parameters for box, view in parts_of(shard, parameter)}

    def backward(self, samples: Sequence[Sample], loss: Loss, distribution: Distribution) -> dict[str, float]:
        """Set the gradient to that of the loss. Returns the sums of the loss's figures."""
        self.model.train()
        self.model.zero_grad_buffer()
        totals: Counter[str] = Counter()
        for figures in self._run(samples, loss, distribution, forward_only=False):
            totals.update({name: value.item() for name, value in figures.items()})
        everyone: Counter[str] = Counter()
        for of_rank in self.world.gather(totals):
            everyone.update(of_rank)
        return dict(everyone)

    @torch.no_grad()
    def logprobs(self, samples: Sequence[Sample], distribution: Distribution) -> list[Tensor]:
        """Each sample's completion log-probs, on every rank's host."""

        def keep(scores: Scores) -> tuple[Tensor, Any]:
            parts = scores.logprobs.cpu().split([len(samples[i].completion) for i in scores.samples])
            return scores.logprobs.sum(), {i: part.numpy() for i, part in zip(scores.samples, parts, strict=True)}

        self.model.eval()
        batches = self.world.gather(self._run(samples, keep, distribution, forward_only=True))
        found = {i: values for of_rank in batches for batch in of_rank for i, values in batch.items()}
        return [torch.from_numpy(found[i]) for i in range(len(samples))]

    def _run(self, samples: Sequence[Sample], loss: Loss, distribution: Distribution, forward_only: bool) -> list[Any]:
        """Run this rank's micro-batches. Each one's figures come back on exactly one rank."""
        layout, device = self.layout, self.world.device
        cp_rank = parallel_state.get_context_parallel_rank()
        plan = packing.schedule(samples, layout.dp, self.options.micro_batch_tokens * layout.cp, self.shares_prompts)
        segments = [segment for batches in plan for batch in batches for segment in batch]
        passes = 1 if forward_only else 2 if self.adapters else 3  # frozen weights need no gradient of their own
        self.flops += passes * forward_flops(self.source.architecture, samples, segments)
        mine = plan[parallel_state.get_data_parallel_rank()]
        multiple = layout.tp * (128 if self.options.fp8 else 1)  # FP8 scales blocks of 128 rows

        def forward(batches: Iterator[MicroBatch], model: torch.nn.Module) -> tuple[Tensor, Any]:
            batch = next(batches)

            def head(hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, **_: Any) -> Tensor:
                weight = output_layer.weight if output_weight is None else output_weight
                return self._score(batch, hidden_states[:, 0], weight, distribution)

            def finish(scores: Tensor) -> tuple[Tensor, Tensor, Any]:
                value, figures = loss(Scores(batch.samples, *scores))
                return value, torch.zeros((), dtype=torch.int, device=device), figures

            tokens = torch.as_tensor(batch.tokens, dtype=torch.long, device=device)[None]
            context = context_of(batch, self.rope, device, self.dtype)
            return model(tokens, None, None, packed_seq_params=context, output_processor=head), finish

        figures: list[Any] = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=(packing.pack(samples, segments, multiple, cp_rank, layout.cp) for segments in mine),
            model=[self.model],
            num_microbatches=len(mine),
            seq_length=0,  # unused: stages tell each other their shapes
            micro_batch_size=1,
            forward_only=forward_only,
        )
        return figures if self.place.tp == 0 and cp_rank == 0 else []

    def _score(self, batch: MicroBatch, hidden: Tensor, weight: Tensor, distribution: Distribution) -> Tensor:
        """Hidden states -> [2, completion tokens]: log-probs and entropy, the same on all TP and CP ranks."""
        model, tp_group = self.source.architecture, parallel_state.get_tensor_model_parallel_group()
        # Completions that begin alike ask for the same token at the same row, which is scored once.
        pairs, pair_of = np.unique(np.stack([batch.rows, batch.targets]), axis=1, return_inverse=True)
        rows, targets, copies, slots = (
            torch.tensor(x, device=hidden.device) for x in (*pairs, pair_of.ravel(), batch.slots)
        )
        if self.layout.tp > 1:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, False, tp_group)
        logprobs, entropy = head_scores(
            hidden.index_select(0, rows),
            weight,
            targets,
            temperature=distribution.temperature * model.logit_divisor,
            group=tp_group,
            vocab_size=min(distribution.vocab or model.vocab, model.vocab),
            main_grad=vars(weight).get("main_grad"),
        )
        mine = torch.stack([logprobs, entropy if self.options.entropy_gradient else entropy.detach()]).index_select(
            1, copies
        )
        if self.layout.cp == 1:
            return mine
        # Every CP rank computes the loss of whole completions, and backward reaches only its own tokens.
        whole = mine.new_zeros(2, batch.completion_tokens).index_copy(1, slots, mine.detach())
        dist.all_reduce(whole, group=parallel_state.get_context_parallel_group())
        return whole.index_copy(1, slots, mine)


def _kernels_of(device: torch.device) -> Kernels:
    if device.type == "cuda":
        return Kernels.for_gpu(torch.cuda.get_device_capability(device))
    return Kernels()


def _sharing_a_range(form: Format, weight: Weight) -> dist.ProcessGroup | None:
    if form == "fp8" and weight.split != "columns":
        return None  # each row has its own, and is whole here
    if weight.expert is None:
        return parallel_state.get_tensor_model_parallel_group()
    return parallel_state.get_expert_tensor_parallel_group()


def _rope(source: Source, device: torch.device) -> Rope | None:
    attention = source.architecture.sizes(Attention)
    if attention is None or not source.architecture.rope:
        return None
    return Rope(source.transformers_config().get_text_config(), attention.head_size, device)
