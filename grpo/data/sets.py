"""--data and --eval-data -> the prompts to train on, and those to evaluate on."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from grpo.config import Settings
from grpo.data.feed import PromptSet
from grpo.data.prompts import Tokenizer
from grpo.data.sources import Arithmetic, Rows, open_rows
from megatron_bridge.errors import UserError
from megatron_bridge.packing import Ids

HELD_OUT = 128  # rows, at most


class Opened(NamedTuple):
    train: Rows
    evaluation: dict[str, Rows]

    @property
    def all(self) -> list[Rows]:
        return [self.train, *self.evaluation.values()]


def open_data(settings: Settings) -> Opened:
    sets = {}
    for value in settings.evaluation.eval_data:
        name, data = named(value)
        if (name := name or Path(data).stem) in sets:
            raise UserError(f"Two sets of --eval-data are called {name}. Name them, as in --eval-data NAME={data}.")
        sets[name] = open_rows(data, settings.data, for_evaluation=True)
    return Opened(open_rows(settings.data.data, settings.data), sets)


def named(value: str) -> tuple[str, str]:
    """NAME=DATA -> its two parts. The name is empty if there is none."""
    match = re.fullmatch(r"([\w.-]+)=(.+)", value)
    return (match[1], match[2]) if match and not Path(value).exists() else ("", value)


def _split(count: int, chosen: int) -> tuple[Ids, Ids]:
    """Some indices at random, and the rest. They don't depend on --seed, so that runs can be compared."""
    order = np.random.default_rng(0).permutation(count)
    return np.sort(order[:chosen]), np.sort(order[chosen:])


def prompt_sets(
    rows: Opened, settings: Settings, tokenizer: Tokenizer, hold_out: bool
) -> tuple[PromptSet, list[PromptSet]]:
    def prompts(name: str, of: Rows, indices: Ids) -> PromptSet:
        result = PromptSet(name, of, indices, tokenizer, settings.data.max_prompt_tokens or 0)
        result.check()
        return result

    evaluation, count = settings.evaluation, len(rows.train)
    sets = [
        prompts(name, of, _split(len(of), evaluation.eval_rows or len(of))[0]) for name, of in rows.evaluation.items()
    ]
    # The built-in task always sets rows aside, so that turning evaluation on or off does not change a run.
    if not hold_out or sets or not (evaluation.eval_every or isinstance(rows.train, Arithmetic)):
        return prompts("train", rows.train, np.arange(count)), sets
    held, rest = _split(count, evaluation.eval_rows or min(max(count // 10, 1), HELD_OUT))
    if not len(rest):
        raise UserError(
            f"{rows.train.name} has {count} rows: too few to set some aside. Give --eval-data, or --eval-every 0."
        )
    return prompts("train", rows.train, rest), [prompts("held_out", rows.train, held)]
