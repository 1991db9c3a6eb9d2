"""--data and --eval-data -> the prompts to train on, and those to evaluate on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from grpo.config.parts import DataConfig
from grpo.config.resolve import split_name
from grpo.data.loader import PromptSet
from grpo.data.prompts import Tokenizer
from grpo.data.row_store import Arithmetic, RowSource, open_rows
from megatron_bridge.errors import UserError
from megatron_bridge.packing.sequence import Ids

MOST_HELD_OUT = 128  # rows, where a tenth of the training data is set aside


class OpenedData(NamedTuple):
    train: RowSource
    evaluation: dict[str, RowSource]

    @property
    def all(self) -> list[RowSource]:
        return [self.train, *self.evaluation.values()]


def open_data(config: DataConfig, python_data: Mapping[str, Any]) -> OpenedData:
    evaluation = {}
    for value in config.evaluation:
        name, data = split_name(value)
        name = name or Path(data).stem
        if name in evaluation:
            raise UserError(f"Two sets of --eval-data are called {name}. Name them, as in --eval-data NAME={data}.")
        evaluation[name] = open_rows(data, config.reading, for_evaluation=True, python_data=python_data)
    return OpenedData(open_rows(config.train, config.reading, python_data=python_data), evaluation)


def split_prompts(
    data: OpenedData, config: DataConfig, tokenizer: Tokenizer, holds_out: bool
) -> tuple[PromptSet, list[PromptSet]]:
    """The prompts to train on, and the sets to evaluate on."""

    def prompt_set(name: str, rows: RowSource, indices: Ids) -> PromptSet:
        prompts = PromptSet(name, rows, indices, tokenizer, config.max_prompt_tokens)
        prompts.check()
        return prompts

    held_out = []
    for name, rows in data.evaluation.items():
        chosen, _ = _choose(len(rows), config.evaluation_rows or len(rows))
        held_out.append(prompt_set(name, rows, chosen))
    count = len(data.train)
    # The built-in task always sets rows aside, so that turning evaluation on or off does not change a run.
    sets_rows_aside = holds_out and not held_out and (config.evaluates or isinstance(data.train, Arithmetic))
    if not sets_rows_aside:
        return prompt_set("train", data.train, np.arange(count)), held_out
    chosen, rest = _choose(count, config.evaluation_rows or min(max(count // 10, 1), MOST_HELD_OUT))
    if not len(rest):
        raise UserError(
            f"{data.train.name} has {count} rows: too few to set some aside. Give --eval-data, or --eval-every 0."
        )
    return prompt_set("train", data.train, rest), [prompt_set("held_out", data.train, chosen)]


def _choose(count: int, chosen: int) -> tuple[Ids, Ids]:
    """Some indices at random, and the rest. They don't depend on --seed, so that runs can be compared."""
    order = np.random.default_rng(0).permutation(count)
    return np.sort(order[:chosen]), np.sort(order[chosen:])
