"""Which prompts are held out. A prompt is known by its key, and stays on its side for as long as the run lasts."""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_bridge.packing.sequence import Ids

Keys = NDArray[np.uint64]

MOST_HELD_OUT = 128  # rows, where a tenth of the training data is set aside


def no_keys() -> Keys:
    return np.zeros(0, np.uint64)


@dataclass(frozen=True, kw_only=True)
class SplitRecord:
    """What a run folder remembers."""

    held_out: Keys = field(default_factory=no_keys)
    training: Keys = field(default_factory=no_keys)  # all that may have been trained on
    reading: tuple[str, ...] = ()  # --data, --prompt-column and --prompt-template, on which the keys depend
    # A run that began in format 1 knew rows and not prompts. It keeps those rows while its data has this digest.
    format_1_digest: str = ""
    format_1_rows: tuple[int, ...] = ()

    def to_json(self) -> str:
        values = vars(self) | {"held_out": [f"{key:016x}" for key in self.held_out.tolist()]}
        values["training"] = base64.b64encode(self.training.astype("<u8").tobytes()).decode()
        return json.dumps(values, indent=1) + "\n"

    @staticmethod
    def from_json(text: bytes) -> "SplitRecord":
        values = json.loads(text)
        return SplitRecord(
            held_out=np.array([int(key, 16) for key in values["held_out"]], np.uint64),
            training=np.frombuffer(base64.b64decode(values["training"]), "<u8"),
            reading=tuple(values["reading"]),
            format_1_digest=values["format_1_digest"],
            format_1_rows=tuple(values["format_1_rows"]),
        )


class RowSplit(NamedTuple):
    training: Ids
    evaluation: dict[str, Ids]  # by set, the rows of that set; under "" the rows that are set aside from --data
    record: SplitRecord


def first_at_random(count: int, chosen: int) -> Ids:
    """They don't depend on --seed, so that runs can be compared."""
    return np.sort(np.random.default_rng(0).permutation(count)[:chosen])


def usual_count(rows: int) -> int:
    return min(max(rows // 10, 1), MOST_HELD_OUT)


def split_rows(
    keys: Keys, evaluation_keys: Mapping[str, Keys], rows_of_each: int, sets_rows_aside: bool, earlier: SplitRecord
) -> RowSplit:
    """`keys` are those of --data. `rows_of_each` is --eval-rows, or 0."""
    evaluation = {}
    held_out = earlier.held_out
    for name, of_set in evaluation_keys.items():
        rows = first_at_random(len(of_set), rows_of_each or len(of_set))
        evaluation[name] = rows[~np.isin(of_set[rows], earlier.training)]
        held_out = np.union1d(held_out, of_set[evaluation[name]])
    if sets_rows_aside:
        rows = _first_of_each(keys, np.flatnonzero(np.isin(keys, held_out)))
        if not len(rows):
            rows = _set_aside(keys, rows_of_each, earlier.training)
        evaluation[""] = rows[: rows_of_each or None]
        held_out = np.union1d(held_out, keys[rows])
    training = np.flatnonzero(~np.isin(keys, held_out))
    record = replace(earlier, held_out=held_out, training=np.union1d(earlier.training, keys[training]))
    return RowSplit(training, evaluation, record)


def split_as_in_format_1(
    keys: Keys, evaluation_keys: Mapping[str, Keys], rows_of_each: int, earlier: SplitRecord
) -> RowSplit:
    aside = np.array(earlier.format_1_rows, np.int64)
    evaluation = {
        name: first_at_random(len(of_set), rows_of_each or len(of_set)) for name, of_set in evaluation_keys.items()
    }
    return RowSplit(np.setdiff1d(np.arange(len(keys)), aside), evaluation or {"": aside}, earlier)


def _set_aside(keys: Keys, count: int, trained: Keys) -> Ids:
    order = np.random.default_rng(0).permutation(len(keys))
    candidates = _first_of_each(keys, order[~np.isin(keys[order], trained)])
    return np.sort(candidates[: count or min(usual_count(len(keys)), max(len(candidates) // 2, 1))])


def _first_of_each(keys: Keys, rows: Ids) -> Ids:
    """Without the later copies of a prompt."""
    _, firsts = np.unique(keys[rows], return_index=True)
    return rows[np.sort(firsts)]
