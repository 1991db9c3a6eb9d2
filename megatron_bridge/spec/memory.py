"""What a piece of the forward and backward pass costs in bytes, and how pieces add up.

The counts follow the code that runs each piece. test_planner.py holds them against the tensors that are alive.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from megatron_bridge.spec.kernels import Kernels

GIB = 2**30
FLOAT32_BYTES = 4
ROWS_PER_FORKING_SEQUENCE = 128
LEAST_FORKING_SEQUENCES = 16


def most_forking_sequences(rows: int) -> int:
    """In a micro-batch with shared rows. A recurrent layer keeps a state for each, as large as tens of rows."""
    return max(rows // ROWS_PER_FORKING_SEQUENCE, LEAST_FORKING_SEQUENCES)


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
        return Cost(kept=inputs, peak=inputs + self.peak, peak_routed=self.peak_routed)

    def routed(self) -> "Cost":
        return self._replace(kept_routed=self.kept, peak_routed=self.peak)


def piece(keeps: float = 0, scratch: float = 0) -> Cost:
    """`scratch` is the most that either pass holds in this piece, beyond what it keeps."""
    return Cost(kept=keeps, peak=keeps + scratch)


def chain(costs: Iterable[Cost]) -> Cost:
    """Pieces that run one after the other."""
    kept = 0.0
    kept_routed = 0.0
    peak = 0.0
    peak_routed = 0.0
    peak_tiles = 0.0
    for cost in costs:
        if kept + cost.peak > peak:
            peak = kept + cost.peak
            peak_routed = kept_routed + cost.peak_routed
            peak_tiles = cost.peak_tiles
        kept += cost.kept
        kept_routed += cost.kept_routed
    return Cost(kept, peak, kept_routed, peak_routed, peak_tiles)


def only_if(condition: object, nbytes: float) -> float:
    """The bytes of a tensor that exists only under some condition."""
    return nbytes if condition else 0


@dataclass(frozen=True, kw_only=True)
class BatchShape:
    """The sizes of one rank's micro-batch."""

    rows: int
    targets: int  # rows that predict a loss token
    keys: int = 0  # rows of keys that attention gathers; 0 if every span sees only its own
    masked: int = 0  # queries x keys, summed over the spans that see more keys than their own
    sequences: int = 1  # that a recurrent layer scans; with shared rows, the stretches between forks
    inherited_states: int = 0  # the stretches that start from another's state
    rescanned: int = 0  # rows that a recurrent layer scans once more, since they are too few for a state
    skew: float = 1.0  # the rows that this rank's experts get, over the mean


@dataclass(frozen=True, kw_only=True)
class TrainingPass:
    """All that a layer's cost depends on, apart from its own sizes."""

    batch: BatchShape
    kernels: Kernels
    hidden: int
    value_bytes: int  # of one value in the model's dtype
    tp: int
    cp: int
    ep: int
    etp: int
    selective: bool  # recomputation
    lora_rank: int  # above 0, the model's own weights are frozen
    lora_experts: bool = False  # routed experts have adapters too

    @property
    def trains_weights(self) -> bool:
        return not self.lora_rank

    @property
    def is_float32(self) -> bool:
        return self.value_bytes == FLOAT32_BYTES

    def bytes_of(self, width: float) -> float:
        """Of a tensor with `width` values for each row."""
        return self.batch.rows * width * self.value_bytes

    def in_float32(self, nbytes: float) -> float:
        return nbytes * FLOAT32_BYTES / self.value_bytes

    @property
    def hidden_states(self) -> float:
        """Of all the rows, as a TP rank has them between two projections."""
        return self.bytes_of(self.hidden)

    @property
    def residual(self) -> float:
        """Hidden states between layers, where sequence parallelism divides the rows."""
        return self.hidden_states / self.tp

    @property
    def gathered(self) -> float:
        """The copy that gathering them makes."""
        return only_if(self.tp > 1, self.hidden_states)

    def as_scanned(self, kernel: int, padding: float = 0) -> "TrainingPass":
        """Between a recurrent layer's projections, where each stretch has a lead-in for a convolution of `kernel`."""
        batch = self.batch
        if not batch.inherited_states and not batch.rescanned:
            return self
        rows = batch.rows + batch.rescanned + (kernel - 1) * batch.inherited_states
        return replace(self, batch=replace(batch, rows=math.ceil(rows * (1 + padding))))

    def forked_states(self, values: float) -> Cost:
        """Each initial state is kept. Backward has their gradients too, and those of the last states."""
        states = self.batch.inherited_states * values * FLOAT32_BYTES
        return piece(states, 2 * states)

    def padded_tokens(self, chunk: int) -> int:
        """Of a recurrent layer: all CP ranks' rows, with each sequence filled up to whole chunks."""
        count = self.batch.sequences
        return count * chunk * math.ceil(self.batch.rows * self.cp / count / chunk)

    def weight_gradient(self, width: float) -> float:
        """Transformer Engine adds it to the gradient buffer in place, and torch makes it first."""
        is_made = self.trains_weights and not self.kernels.transformer_engine
        return only_if(is_made, width * self.hidden * self.value_bytes)

    def norm(self, nbytes: float, keeps_input: bool = True, can_fuse: bool = True) -> Cost:
        output_gradient = nbytes
        working = 4 * self.in_float32(nbytes)  # torch's works in four float32 tensors
        if self.kernels.cuda and can_fuse:
            working = nbytes
        return piece(only_if(keeps_input, nbytes), output_gradient + working)

    def project_in(self, width: float, adapted: bool = True) -> Cost:
        """Hidden states -> `width` columns on this rank. It keeps its input, which is the norm's output."""
        output = self.bytes_of(width)
        backward = output + self.gathered + self.residual + self.weight_gradient(width)
        if self.kernels.transformer_engine:
            backward += self.gathered  # the input, gathered again; megatron-core has a standing buffer for it
        if self.lora_rank and adapted:
            return piece(self.residual + self.bytes_of(self.lora_rank), backward)
        return piece(only_if(self.trains_weights, self.residual), backward)

    def project_out(self, width: float, adapted: bool = True) -> Cost:
        """`width` columns on this rank -> hidden states."""
        inputs = self.bytes_of(width)
        backward = self.gathered + inputs + self.weight_gradient(width)
        if self.lora_rank and adapted:
            low_rank = self.bytes_of(self.lora_rank) / self.tp
            return piece(inputs + low_rank, backward)
        return piece(only_if(self.trains_weights, inputs), backward)
