"""What a piece of the forward and backward pass costs in bytes, and how pieces add up."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from megatron_bridge.kernels import Kernels


class Cost(NamedTuple):
    """Backward frees in the opposite order of forward, so a piece meets the same earlier ones in both passes."""

    kept: float = 0  # from its forward pass until its backward pass
    peak: float = 0  # while either runs, with what it keeps
    # Only for the report: how much of those two is experts' routed rows, and how much is the log-prob pass.
    kept_routed: float = 0
    peak_routed: float = 0
    peak_tiles: float = 0

    def beside(self, held: float) -> "Cost":
        """With `held` more bytes alive while it runs."""
        return self._replace(peak=self.peak + held)

    def recomputed(self, inputs: float) -> "Cost":
        """Only its inputs are kept. Backward runs it again, and then meets the same peak."""
        return Cost(inputs, inputs + self.peak, 0, self.peak_routed)

    def routed(self) -> "Cost":
        return Cost(self.kept, self.peak, self.kept, self.peak)


def step(keeps: float = 0, scratch: float = 0) -> Cost:
    return Cost(keeps, keeps + scratch)


def chain(costs: Iterable[Cost]) -> Cost:
    kept = peak = kept_routed = peak_routed = peak_tiles = 0.0
    for cost in costs:
        if kept + cost.peak > peak:
            peak, peak_routed, peak_tiles = kept + cost.peak, kept_routed + cost.peak_routed, cost.peak_tiles
        kept += cost.kept
        kept_routed += cost.kept_routed
    return Cost(kept, peak, kept_routed, peak_routed, peak_tiles)


class Batch(NamedTuple):
    """The sizes of one rank's micro-batch."""

    rows: int
    targets: int  # rows that predict a completion token
    keys: int = 0  # rows of keys that attention gathers; 0 if every span sees only its own
    masked: int = 0  # queries x keys, summed over the spans that see more keys than their own
    sequences: int = 1
    skew: float = 1.0  # the rows that this rank's experts get, over the mean


class Pass(NamedTuple):
    """All that a layer's cost depends on, apart from its sizes."""

    batch: Batch
    kernels: Kernels
    hidden: int
    size: int  # bytes of one value in the model's dtype
    tp: int
    cp: int
    ep: int
    etp: int
    rope: bool
    selective: bool
    lora: int  # the rank; above 0, the model's own weights are frozen

    def rows_of(self, width: float) -> float:
        return self.batch.rows * width * self.size

    @property
    def whole(self) -> float:
        """Hidden states of all the rows, as a TP rank has them between two projections."""
        return self.rows_of(self.hidden)

    @property
    def residual(self) -> float:
        """Hidden states between layers, where sequence parallelism divides the rows."""
        return self.whole / self.tp

    @property
    def gathered(self) -> float:
        """The copy that gathering them makes."""
        return self.whole * (self.tp > 1)

    def padded_tokens(self, chunk: int) -> int:
        """Of a recurrent layer: all CP ranks' rows, with each sequence filled up to whole chunks."""
        count = self.batch.sequences
        return count * chunk * math.ceil(self.batch.rows * self.cp / count / chunk)

    def weight_gradient(self, width: float) -> float:
        """Transformer Engine adds it to the gradient buffer in place, and torch makes it first."""
        return 0 if self.lora or self.kernels.transformer_engine else width * self.hidden * self.size

    def norm(self, nbytes: float, keeps: bool = True) -> Cost:
        """Backward has the output's gradient. Torch's works in four float32 tensors, and a fused one in none."""
        wide = nbytes if self.kernels.transformer_engine else 4 * nbytes * 4 / self.size
        return step(nbytes * keeps, nbytes + wide)

    def project_in(self, width: float, adapted: bool = True) -> Cost:
        """Hidden states -> `width` columns on this rank. It keeps its input, the norm's output."""
        keeps = self.residual * (adapted or not self.lora)
        backward = self.rows_of(width) + self.gathered + self.residual + self.weight_gradient(width)
        if self.kernels.transformer_engine:
            backward += self.gathered  # the input, gathered again; megatron-core has a standing buffer for it
        if self.lora and adapted:  # the layer's output, the adapter's, and their sum
            return step(keeps + self.rows_of(self.lora), max(backward + self.residual, 3 * self.rows_of(width)))
        return step(keeps, backward)

    def project_out(self, width: float, adapted: bool = True) -> Cost:
        given = self.rows_of(width)
        backward = self.gathered + given + self.weight_gradient(width)
        if self.lora and adapted:  # the input gets a gradient from the layer and one from the adapter
            return step(given + self.rows_of(self.lora) / self.tp, max(backward + given, 2 * self.residual))
        return step(0, backward) if self.lora else step(given, backward)
