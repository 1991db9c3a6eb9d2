"""--data and --eval-data -> the prompts to train on, and those to evaluate on."""

import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from grpo.config.parts import DataConfig
from grpo.config.resolve import split_name
from grpo.config.schema import Settings
from grpo.data.held_out import RowSplit, SplitRecord, first_at_random, split_as_in_format_1, split_rows, usual_count
from grpo.data.loader import PromptSet
from grpo.data.prompts import Tokenizer
from grpo.data.row_store import ARITHMETIC, RowStore, open_rows
from megatron_bridge.errors import UserError, counted, shown
from megatron_bridge.packing.sequence import Ids

log = logging.getLogger(__name__)

MOST_LISTED = 8  # files


class OpenedData(NamedTuple):
    train: RowStore
    evaluation: dict[str, RowStore]

    @property
    def all(self) -> list[RowStore]:
        return [self.train, *self.evaluation.values()]


@dataclass(frozen=True, kw_only=True)
class SplitHistory:
    """What earlier starts of a run have left. In format 1 that is no record, but its settings and evaluations."""

    record: SplitRecord = field(default_factory=SplitRecord)
    format_1_settings: Settings | None = None
    format_1_prompts: frozenset[tuple[int, ...]] = frozenset()  # the token ids that it was evaluated on

    @property
    def began_in_format_1(self) -> bool:
        return bool(self.format_1_settings or self.record.format_1_digest)


def open_data(config: DataConfig, python_data: Mapping[str, Any], needed_columns: frozenset[str]) -> OpenedData:
    train = open_rows(config.train, config.reading, False, python_data, needed_columns, config.prompts_may_be_empty)
    evaluation = {}
    for value in config.evaluation:
        name, data = split_name(value)
        name = name or Path(data).stem
        if name in evaluation:
            raise UserError(f"Two sets of --eval-data are called {name}. Name them, as in --eval-data NAME={data}.")
        rows = open_rows(data, config.reading, True, python_data, needed_columns, config.prompts_may_be_empty)
        if rows.is_for_training and set(rows.files) & set(train.files):
            raise UserError(
                f"--eval-data {data} has no split for evaluation, and --data reads the same {rows.files[0]}. "
                "Leave --eval-data out, and --eval-every sets rows aside."
            )
        evaluation[name] = rows
    return OpenedData(train, evaluation)


def announce_files(data: OpenedData) -> None:
    for label, rows in {"Data": data.train, **{f"Evaluation {name}": r for name, r in data.evaluation.items()}}.items():
        files = ", ".join(rows.files[:MOST_LISTED])
        if len(rows.files) > MOST_LISTED:
            files += f" and {len(rows.files) - MOST_LISTED} more"
            print(f"{label}: {', '.join(rows.files)}", file=sys.stderr)  # which is the rank's log
        log.info("%s: %s of %s", label, counted(len(rows), "row"), files)
        if rows.notes.skipped:
            skipped = counted(rows.notes.skipped, "bad row")
            log.warning("Skipped %s of %s. The first: %s", skipped, rows.name, rows.notes.first_skipped)


def split_prompts(
    data: OpenedData, config: DataConfig, tokenizer: Tokenizer, history: SplitHistory | None
) -> tuple[PromptSet, list[PromptSet], SplitRecord]:
    """The prompts to train on, the sets to evaluate on, and what to remember. With no history, none is held out."""

    def prompt_set(name: str, rows: RowStore, indices: Ids) -> PromptSet:
        return PromptSet(name, rows, indices, tokenizer, config.max_prompt_tokens)

    train = prompt_set("train", data.train, np.arange(len(data.train)))
    held_out = []
    record = SplitRecord()
    if history is not None:
        record = history.record
        if history.format_1_settings:
            record = _record_of_format_1(train, history.format_1_settings, history.format_1_prompts)
        split = _checked_split(data, config, record)
        record = split.record
        train = replace(train, indices=split.training)
        for name, indices in split.evaluation.items():
            if len(indices):
                held_out.append(prompt_set(name or "held_out", data.evaluation.get(name, data.train), indices))
    for prompts in (*held_out, train):
        prompts.check()
    return train, held_out, record


def _sets_rows_aside(data: str, has_evaluation_data: bool, evaluates: bool) -> bool:
    """The built-in task always does, so that turning evaluation on or off does not change a run."""
    return not has_evaluation_data and (evaluates or data == ARITHMETIC)


def _checked_split(data: OpenedData, config: DataConfig, earlier: SplitRecord) -> RowSplit:
    train = data.train
    evaluation_keys = {name: rows.keys for name, rows in data.evaluation.items()}
    sets_rows_aside = _sets_rows_aside(train.name, bool(data.evaluation), config.evaluates)
    reading = (train.name, config.reading.prompt_column or "", config.reading.prompt_template or "")
    is_the_same_data = earlier.reading[:1] == (train.name,)
    is_read_anew = is_the_same_data and earlier.reading != reading
    if is_read_anew and (sets_rows_aside or len(earlier.held_out)) and not np.isin(train.keys, earlier.training).any():
        raise UserError(
            "The prompts are now made of other columns, so the run can't tell which it has held out. "
            "Give the old --prompt-column and --prompt-template, or a new --output."
        )
    earlier = replace(earlier, reading=reading)
    if earlier.format_1_digest == train.notes.digest:
        split = split_as_in_format_1(train.keys, evaluation_keys, config.evaluation_rows, earlier)
    else:
        split = split_rows(train.keys, evaluation_keys, config.evaluation_rows, sets_rows_aside, earlier)

    for name, rows in data.evaluation.items():
        _announce_overlap(train, rows, split, name, config.evaluation_rows)
    if not len(split.training) and data.evaluation:
        raise UserError(f"Every prompt of {train.name} is held out in --eval-data. Give other data to evaluate on.")
    if not len(split.training):
        raise UserError(
            f"{train.name} has {counted(len(np.unique(train.keys)), 'distinct prompt')}: too few to set some aside. "
            "Give --eval-data, or --eval-every 0."
        )
    if config.evaluates and not all(map(len, split.evaluation.values())):
        raise UserError(
            "This run has had all these prompts among its training data, so none can be held out now. "
            "Give --eval-data with new prompts, or --eval-every 0, or a new --output."
        )
    set_aside = len(split.evaluation.get("", ()))
    if config.evaluates and 0 < set_aside < config.evaluation_rows:
        log.warning(
            "Only %s can be held out, not --eval-rows %d.", counted(set_aside, "prompt"), config.evaluation_rows
        )
    return split


def _announce_overlap(train: RowStore, rows: RowStore, split: RowSplit, name: str, rows_of_each: int) -> None:
    chosen = first_at_random(len(rows), rows_of_each or len(rows))
    used = split.evaluation[name]
    in_both = used[np.isin(rows.keys[used], train.keys)]
    is_trained_on = np.isin(rows.keys[in_both], train.keys[split.training]).any()
    cases = {
        "also in --data, and " + ("stay there" if is_trained_on else "not trained on"): in_both,
        "among what this run has trained on, and not evaluated": np.setdiff1d(chosen, used),
    }
    for what, indices in cases.items():
        if len(indices):
            first = rows[int(indices[0])]
            count = counted(len(indices), "prompt")
            log.warning("%s of %s: %s. The first is %s: %s", count, name, what, first.place, shown(first.prompt))


def _record_of_format_1(everything: PromptSet, then: Settings, evaluated: frozenset[tuple[int, ...]]) -> SplitRecord:
    """Format 1 chose rows by their number. If the data has changed since, its evaluations say which prompts."""

    def ids_of(index: int) -> tuple[int, ...]:
        prompt = everything.get(index)
        return tuple(prompt.ids.tolist()) if prompt else ()

    rows = everything.rows
    aside: Ids = np.zeros(0, np.int64)
    if _sets_rows_aside(then.data.data, bool(then.evaluation.eval_data), bool(then.evaluation.eval_every)):
        aside = first_at_random(len(rows), then.evaluation.eval_rows or usual_count(len(rows)))
        if not evaluated <= set(map(ids_of, aside.tolist())):
            found = [index for index in range(len(rows)) if ids_of(index) in evaluated]
            aside = np.array(found) if found else aside
    return SplitRecord(
        held_out=np.unique(rows.keys[aside]),
        training=np.setdiff1d(rows.keys, rows.keys[aside]),
        format_1_digest=rows.notes.digest,
        format_1_rows=tuple(aside.tolist()),
    )
