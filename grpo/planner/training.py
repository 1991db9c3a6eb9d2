"""The trainer's memory on each pipeline stage."""

import math
from collections import Counter
from typing import NamedTuple

from grpo.planner.cost import Batch, Cost, Pass, chain, step
from grpo.planner.layers import layer_cost
from grpo.planner.state import Held, State, held, held_of_layer, state_of
from megatron_bridge.architecture import Architecture
from megatron_bridge.blocks import Attention
from megatron_bridge.kernels import Kernels
from megatron_bridge.layout import Layout
from megatron_bridge.options import Options

TILE = {False: (512, 2048), True: (4096, 8192)}  # of megatron_bridge.logprobs, on a CPU and on a GPU
SKEW = 2  # under expert parallelism, the busiest rank is taken to get this many times the mean of the rows


class Stage(NamedTuple):
    """Bytes on one rank. The last three are those at the peak of a training step."""

    state: State
    activations: float
    moe_dispatch: float
    logprob_tiles: float

    @property
    def peak(self) -> float:
        state = self.state
        passing = self.activations + self.moe_dispatch + self.logprob_tiles
        return state.parameters + state.gradients + state.optimizer + passing


def fullest_batch(tokens: int, longest: int, prompt: int, sharing: int, layout: Layout) -> Batch:
    """The most of each size that a micro-batch of `tokens` can have. `sharing` completions may share a prompt."""
    rows = max(tokens, math.ceil(longest / layout.cp))  # a sample is never cut
    rows += -rows % layout.tp
    keys = 0
    if layout.cp > 1:  # a rank's two chunks of a sequence see 2 cp + 1 chunks between them
        keys = math.ceil(rows * (layout.cp + 0.5))
    elif sharing > 1:  # at worst, completions of two tokens, each with its own copy of the prompt's keys
        keys = math.ceil(rows * (prompt + 1) * sharing / (prompt + sharing))
    sequences = math.ceil(rows * layout.cp / longest)
    return Batch(rows, rows, keys, rows * longest if keys else 0, sequences, min(layout.ep, SKEW))


class Trainer:
    """Layers of one kind are counted once, so that a search can try thousands of layouts."""

    def __init__(self, model: Architecture, options: Options, kernels: Kernels) -> None:
        """The options' recomputation and micro-batch size are not used: each question brings its own."""
        self.model, self.options, self.kernels = model, options, kernels
        self.table = options.lora.added_to(model) if options.lora else model
        self.size = 4 if options.dtype == "float32" else 2
        self.layers = list({layer.kind: layer for layer in self.table.layers}.values())
        self._stages: dict[int, list[tuple[int, ...]]] = {}
        self._held: dict[tuple[int, ...], list[Counter[Held]]] = {}
        self._states: dict[Layout, list[State]] = {}

    def _kinds(self, layout: Layout) -> list[tuple[int, ...]]:
        """Each stage's layers, as positions in self.layers."""
        if layout.pp not in self._stages:
            number = {layer.kind: i for i, layer in enumerate(self.layers)}
            self._stages[layout.pp] = [tuple(number[x.kind] for x in stage) for stage in layout.stages(self.model)]
        return self._stages[layout.pp]

    def _parameters(self, layout: Layout) -> list[Counter[Held]]:
        if (key := (layout.tp, layout.pp, layout.ep, layout.etp)) not in self._held:
            model, options = self.model, self.options
            of_kind = [held_of_layer(layer, layout, options) for layer in self.layers]
            stages = [Counter[Held]() for _ in range(layout.pp)]
            for found, kinds in zip(stages, self._kinds(layout), strict=True):
                for i, layers in Counter(kinds).items():
                    found.update({kind: count * layers for kind, count in of_kind[i].items()})
            head = [model.head_weight] * (not model.tied or layout.pp > 1)
            stages[0].update(held([model.embedding_weight], layout, options, in_layer=False))
            stages[-1].update(held([model.final_norm_weight, *head], layout, options, in_layer=False))
            self._held[key] = stages
        return self._held[key]

    def states(self, layout: Layout) -> list[State]:
        if layout not in self._states:
            fused = self.kernels.transformer_engine
            self._states[layout] = [state_of(found, layout, self.size, fused) for found in self._parameters(layout)]
        return self._states[layout]

    def _pass(self, layout: Layout, recompute: str, batch: Batch) -> Pass:
        model, lora = self.model, self.options.lora
        axes = layout.tp, layout.cp, layout.ep, layout.etp
        rank = lora.rank if lora else 0
        return Pass(batch, self.kernels, model.hidden, self.size, *axes, model.rope, recompute == "selective", rank)

    def logprob_pass(self, layout: Layout, batch: Batch) -> float:
        """The most that the fused head allocates, in either direction."""
        hidden, shard = self.model.hidden, math.ceil(self.model.vocab / layout.tp)
        tokens, rows = map(min, TILE[self.kernels.cuda], (batch.targets, shard))
        tile, trains = 4 * tokens * rows, not self.options.lora
        # A CPU multiplies float32 copies of the two factors.
        copies = 4 * (tokens + rows) * hidden * (self.size != 4 and not self.kernels.cuda)
        gradients = 4 * batch.targets * hidden + 4 * rows * hidden * (not trains)
        product = 4 * max(tokens, rows * trains) * hidden
        # Backward has the logits, the last tile until this one is done, and two more for the entropy's gradient.
        tiles = 1 + (batch.targets > tokens or shard > rows) + 2 * self.options.entropy_gradient
        return gradients + max(tiles * tile, tile + product + copies)

    def stages(self, layout: Layout, recompute: str, batch: Batch) -> list[Stage]:
        p, model = self._pass(layout, recompute, batch), self.model
        costs = [layer_cost(layer.kind, p) for layer in self.layers]
        if recompute == "full":  # a layer's own count includes its input, and not the output that is made again
            costs = [cost.recomputed(0)._replace(kept=p.residual).beside(p.residual) for cost in costs]
        # Its gradient is added to the buffer in float32.
        embedding = step(0, p.whole * (1 + 4 / self.size * (self.size != 4)) + p.gathered)
        attention = model.sizes(Attention)
        rotation = step(p.rows_of(attention.head_size) if attention and model.rope else 0)
        tiles, chosen = self.logprob_pass(layout, batch), batch.targets * model.hidden * self.size
        head = Cost(chosen, chosen + p.residual + max(tiles - p.residual, p.gathered + p.whole), peak_tiles=tiles)
        # megatron-core's own linear layers gather their input into a buffer that is never freed.
        standing = p.gathered * (not self.kernels.transformer_engine and not p.lora)

        stages = []
        for i, (kinds, state) in enumerate(zip(self._kinds(layout), self.states(layout), strict=True)):
            layers = chain(costs[kind] for kind in kinds)
            last = [p.norm(p.residual), head] if i == layout.pp - 1 else [step(p.residual)]
            one = chain([rotation, *[embedding] * (i == 0), layers, *last])
            # One forward, one backward: a stage has a micro-batch under way for itself and each later stage.
            others = layout.pp - 1 - i
            sending = 2 * p.residual * (layout.pp > 1)  # what is being sent, and what is being received
            peak, routed = one.peak + others * one.kept + sending, one.peak_routed + others * one.kept_routed
            if state.update > peak:
                stages.append(Stage(state, state.update + standing, 0, 0))
            else:
                stages.append(Stage(state, peak + standing - routed - one.peak_tiles, routed, one.peak_tiles))
        return stages
