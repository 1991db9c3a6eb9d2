"""Where a run is, as each checkpoint records it. Needs no torch."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from megatron_bridge.checkpoint.format import DamagedCheckpointError, Manifest


@dataclass(frozen=True)
class Progress:
    """With the settings, this fixes the learning rate and every random draw to come: there is no generator to save."""

    step: int = 0
    updates: int = 0  # Adam's count
    position: int = 0  # in the data
    skipped: int = 0  # updates whose gradient was not finite
    skipped_in_a_row: int = 0
    eval_reward: float | None = None  # if this step was evaluated


def best_step(checkpoints: Mapping[int, Path]) -> int | None:
    """The checkpoint with the highest held-out reward; the later of two equal ones."""
    scores = []
    for step, path in checkpoints.items():
        with contextlib.suppress(DamagedCheckpointError):
            if (reward := Manifest.read(path).info["progress"]["eval_reward"]) is not None:
                scores.append((reward, step))
    return max(scores)[1] if scores else None
