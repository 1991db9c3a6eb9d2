"""How a model is spread over ranks, and the rules that say which layouts work. Needs no torch."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from megatron_bridge.architecture import Architecture
from megatron_bridge.blocks import Attention, DeltaNet, Experts, Layer, Mamba, Mlp
from megatron_bridge.errors import UserError
from megatron_bridge.table import Box, Shape, Weight

AXES = ("tp", "pp", "cp", "ep", "etp")


@dataclass(frozen=True)
class Layout:
    """Sequence parallelism is on whenever tp > 1. The ranks that are left over are data-parallel."""

    ranks: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    etp: int = 1

    @property
    def dp(self) -> int:
        return self.ranks // (self.tp * self.pp * self.cp)

    @property
    def fewest_ranks(self) -> int:
        """Experts are laid over the same ranks as the rest of their stage, in a grid of their own."""
        return self.pp * math.lcm(self.tp * self.cp, self.ep * self.etp)

    @property
    def flags(self) -> str:
        return " ".join(f"--{axis} {getattr(self, axis)}" for axis in AXES if getattr(self, axis) > 1) or "--tp 1"

    def stages(self, model: Architecture) -> list[tuple[Layer, ...]]:
        """Each pipeline stage's layers. Spare blocks go to the middle: the ends hold the embedding and the head."""
        each, spare = divmod(len(model.blocks), self.pp)
        longer = [*range(1, self.pp - 1), 0][:spare]
        blocks = iter(model.blocks)
        return [sum(itertools.islice(blocks, each + (stage in longer)), ()) for stage in range(self.pp)]

    def shards(self, model: Architecture, place: "Place") -> list["Shard"]:
        """The parameters of the rank at `place`."""
        shards: list[Shard] = []

        def add(weight: Weight, prefix: str = "", copy: bool = False) -> None:
            name, index, count = prefix + weight.name, place.tp, self.tp
            if weight.expert is not None:
                owner, local = divmod(weight.expert, experts_per_rank)
                if owner != place.ep:
                    return
                name, index, count = name.format(local), place.etp, self.etp
            copy = copy or (weight.split == "none" and index > 0)
            shards.append(Shard(name, weight, weight.shard_shape(count), weight.boxes(index, count), copy))

        experts = model.sizes(Experts)
        experts_per_rank = experts.count // self.ep if experts else 0
        if place.pp == 0:
            add(model.embedding_weight)
        for i, layer in enumerate(self.stages(model)[place.pp]):
            for weight in layer.weights:
                add(weight, f"decoder.layers.{i}.")
        if place.pp == self.pp - 1:
            add(model.final_norm_weight)
            if not model.tied or self.pp > 1:
                add(model.head_weight, copy=model.tied)
        return shards


class Place(NamedTuple):
    """A rank's position on the axes that divide parameters."""

    tp: int = 0
    pp: int = 0
    ep: int = 0
    etp: int = 0


class Shard(NamedTuple):
    """One parameter of one rank."""

    name: str
    weight: Weight
    shape: Shape
    boxes: list[Box]
    copy: bool  # a TP peer or the first stage holds the same values, and answers for them


def _must_divide(flag: str, size: int, counts: dict[str, int]) -> Iterator[str]:
    for what, count in counts.items():
        if count % size:
            yield f"{flag} must divide the model's {what} ({count})"


def broken_tensor_rules(model: Architecture, flag: str, size: int) -> Iterator[str]:
    """What tensor parallelism of this size can't cut, in the trainer or in an engine."""
    counts = {}
    if attention := model.sizes(Attention):
        counts["attention heads"] = attention.heads
        if attention.kv_heads % size and size % attention.kv_heads:
            yield f"{flag} must divide the model's KV heads ({attention.kv_heads}) or be a multiple of them"
    if mlp := model.sizes(Mlp):
        counts["MLP width"] = mlp.width
    if experts := model.sizes(Experts):
        counts["shared expert's width"] = experts.shared_width
    if delta_net := model.sizes(DeltaNet):
        counts["delta net key heads"] = delta_net.key_heads
    if mamba := model.sizes(Mamba):
        counts["Mamba groups"] = mamba.groups
    yield from _must_divide(flag, size, counts)


def broken_model_rules(model: Architecture, layout: Layout) -> Iterator[str]:
    """The rules that no number of ranks would satisfy."""
    tp, cp = f"--tp {layout.tp}", f"--cp {layout.cp}"
    yield from broken_tensor_rules(model, tp, layout.tp)
    if attention := model.sizes(Attention):
        yield from _must_divide(tp, layout.tp, {"key and value width": 2 * attention.kv_heads * attention.head_size})
    if layout.pp > len(model.blocks):
        yield f"--pp {layout.pp} must not exceed the model's layers ({len(model.blocks)})"
    if experts := model.sizes(Experts):
        yield from _must_divide(f"--ep {layout.ep}", layout.ep, {"experts": experts.count})
        yield from _must_divide(f"--etp {layout.etp}", layout.etp, {"expert width": experts.width})
    elif layout.ep > 1 or layout.etp > 1:
        yield "--ep and --etp must be 1, since the model has no experts"
    # Recurrent layers can't be cut along the sequence, so CP divides their heads instead.
    if delta_net := model.sizes(DeltaNet):
        yield from _must_divide(f"{tp} x {cp}", layout.tp * layout.cp, {"delta net key heads": delta_net.key_heads})
    if mamba := model.sizes(Mamba):
        yield from _must_divide(f"{tp} x {cp}", layout.tp * layout.cp, {"Mamba heads": mamba.heads})
        groups = max(mamba.groups // layout.tp, 1)
        if groups % layout.cp and layout.cp % groups:
            yield f"{cp} must divide the Mamba groups of a TP rank ({groups}) or be a multiple of them"


def broken_rule(model: Architecture, layout: Layout) -> str | None:
    """The first rule that this layout breaks, or None if it works."""
    if rule := next(broken_model_rules(model, layout), None):
        return rule
    if layout.ranks % layout.fewest_ranks:
        return (
            f"the number of ranks ({layout.ranks}) must be a multiple of {layout.fewest_ranks}, "
            "so that both tp x cp x pp and ep x etp x pp divide it"
        )
    return None


def working_layouts(model: Architecture, ranks: int) -> Iterator[Layout]:
    divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
    for pp in divisors:
        pairs = [(a, b) for a in divisors for b in divisors if ranks % (a * b * pp) == 0]
        dense = [Layout(ranks, tp, pp, cp) for tp, cp in pairs]
        sparse = [(ep, etp) for ep, etp in pairs if not broken_rule(model, Layout(ranks, ep=ep, etp=etp))]
        for layout in dense:
            if not broken_rule(model, layout):
                yield from (replace(layout, ep=ep, etp=etp) for ep, etp in sparse)


def nearest_layouts(model: Architecture, wanted: Layout, count: int = 3) -> list[Layout]:
    def distance(layout: Layout) -> tuple[int, float]:
        steps = [abs(math.log(getattr(layout, axis) / getattr(wanted, axis))) for axis in AXES]
        return sum(step > 0 for step in steps), sum(steps)

    return sorted(working_layouts(model, wanted.ranks), key=distance)[:count]


def check_layout(model: Architecture, layout: Layout) -> None:
    if rule := broken_rule(model, layout):
        nearest = "; ".join(other.flags for other in nearest_layouts(model, layout))
        ranks = f"{layout.ranks} rank{'s' * (layout.ranks > 1)}"
        raise UserError(f"The layout {layout.flags} can't work: {rule}.\nThe nearest that work on {ranks}: {nearest}")
