"""What the named runs remember: the prompts that they held out or trained on, and their lowest held-out reward."""

import functools
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from grpo.data.splits import SplitHistory
from grpo.evaluation.candidates import Candidate
from grpo.run.restart import latest_manifest, split_history
from grpo.run.stored_state import state_of

log = logging.getLogger(__name__)


def _checkpoints_of(candidate: Candidate) -> list[Path]:
    """Returns the latest first."""
    saved = list(reversed(candidate.run.saved().values())) if candidate.run else []
    return saved or list(filter(None, [candidate.checkpoint]))


def joint_split(from_runs: list[Candidate]) -> SplitHistory:
    """Returns the first run's held-out prompts, without those that any of the runs may have trained on."""
    histories = [split_history(_checkpoints_of(candidate), candidate.run) for candidate in from_runs]
    if not histories:
        return SplitHistory()
    for candidate, history in zip(from_runs, histories, strict=True):
        if not len(history.record.training) and not history.format_1_settings:
            log.warning("%s has no split.json, so the prompts that it trained on can't be left out.", candidate.name)
    first = histories[0]
    trained = functools.reduce(np.union1d, [history.record.training for history in histories])
    held_out = np.setdiff1d(first.record.held_out, trained)
    if left_out := len(first.record.held_out) - len(held_out):
        log.warning("Of the first run's held-out prompts, %d are left out: another run has trained on them.", left_out)
    return replace(first, record=replace(first.record, held_out=held_out, training=trained))


def lowest_held_out_reward(from_runs: list[Candidate]) -> float:
    manifests = filter(None, (latest_manifest(_checkpoints_of(candidate)) for candidate in from_runs))
    return min((state_of(manifest.info["progress"]).lowest_eval_reward for manifest in manifests), default=0.0)
