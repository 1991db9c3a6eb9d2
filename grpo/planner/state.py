"""Parameters, gradients and optimizer state, from the weight table."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from megatron_bridge.blocks import Experts, Layer
from megatron_bridge.layout import Layout
from megatron_bridge.options import Options
from megatron_bridge.table import Shape, Weight


class Held(NamedTuple):
    """A kind of parameter on a rank."""

    shape: Shape
    expert: bool = False
    float32: bool = False
    trained: bool = True
    muon: bool = False
    linear: bool = False  # the weight of a linear layer


class State(NamedTuple):
    """Bytes on one rank."""

    parameters: float
    gradients: float
    optimizer: float
    saved: float  # its share of a checkpoint
    update: float  # what the optimizer's step allocates
    numel: int  # parameters, not bytes


def held(weights: Iterable[Weight], layout: Layout, options: Options, in_layer: bool = True) -> Counter[Held]:
    found = Counter[Held]()
    for weight in weights:
        expert = weight.expert is not None
        shape = weight.shard_shape(layout.etp if expert else layout.tp)
        matrix = in_layer and len(shape) == 2 and not weight.name.endswith(("router.weight", "gate_weight"))
        linear = matrix and weight.name.endswith(".weight")
        found[Held(shape, expert, weight.float32, options.trains(weight.name), matrix and options.muon, linear)] += 1
    return found


def held_of_layer(layer: Layer, layout: Layout, options: Options) -> Counter[Held]:
    """Experts are all alike, so the first stands for those of the rank."""
    found = held((weight for weight in layer.weights if not weight.expert), layout, options)
    local = layer.kind.count // layout.ep if isinstance(layer.kind, Experts) else 0
    return Counter({kind: count * local if kind.expert else count for kind, count in found.items()})


def state_of(parameters: Counter[Held], layout: Layout, size: int, transformer_engine: bool) -> State:
    """`size` is the bytes of one value in the model's dtype."""
    values = gradients = optimizer = saved = update = 0.0
    total = 0
    replicas = {False: layout.dp * layout.cp, True: layout.ranks // (layout.pp * layout.ep * layout.etp)}
    for_muon: dict[bool, list[tuple[int, int]]] = {False: [], True: []}
    for kind, count in parameters.items():
        numel, width = math.prod(kind.shape), 4 if kind.float32 else size
        total += numel * count
        if kind.trained and kind.muon:
            for_muon[kind.expert].append((numel, count))
            continue
        values += numel * count * width
        if kind.trained:
            share = numel * count / replicas[kind.expert]
            gradients += numel * count * 4
            optimizer += share * (8 if width == 4 else 12)  # a float32 parameter is its own master copy
            saved += share * 12

    for expert, matrices in for_muon.items():
        if matrices:
            # Whole matrices are dealt to the emptiest replica, and the buffers are padded to the fullest one's share.
            largest, n = max(numel for numel, _ in matrices), replicas[expert]
            mean = sum(numel * count for numel, count in matrices) / n
            share = max(largest, min(mean + largest * (1 - 1 / n), sum(x * math.ceil(c / n) for x, c in matrices)))
            values += share * n * size
            gradients += share * n * 4
            optimizer += share * (4 if size == 4 else 8)
            saved += share * 8
            # Newton-Schulz holds the update, its normalized copy, two iterates, and two squares that are no larger.
            update = max(update, 6 * 4 * largest * (layout.etp if expert else layout.tp))

    if transformer_engine:
        # A layer that adds its gradient to the buffer itself hands autograd a stand-in. One of each shape stays.
        gradients += size * sum(map(math.prod, {kind.shape for kind in parameters if kind.linear and kind.trained}))
    return State(values, gradients, optimizer, saved, update, total)
