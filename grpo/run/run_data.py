"""The rows that a start has opened, in the forms in which a resume compares them with a checkpoint's."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from grpo.config.schema import Settings
from grpo.config.task_settings import data_by_name
from grpo.data.loader import PromptSet
from grpo.data.row_order import ROW_HASHES, RowOrder, Shuffle
from grpo.data.row_store import RowStore


@dataclass(frozen=True, kw_only=True)
class RunData:
    training: list[PromptSet]
    evaluation: list[RowStore]  # of --eval-data

    def orders(self, seed: int) -> list[RowOrder]:
        """Returns each training set's order, as a new run has it."""
        return [
            RowOrder(name=prompts.name, data=prompts.rows.name, rows=prompts.hashes(), shuffle=Shuffle(seed=seed))
            for prompts in self.training
        ]

    def format_5_digests(self, stored: Mapping[str, str]) -> dict[str, str]:
        """Returns the digests that can be compared with those that a checkpoint of formats 2 to 5 has stored."""
        sets = {"data": [prompts.rows for prompts in self.training], "eval_data": self.evaluation}
        return {key: " ".join(rows.format_5_digest for rows in sets[key]) for key in sets.keys() & stored.keys()}

    def format_5_orders(self, then: Mapping[str, Any], stored_digests: Mapping[str, str]) -> list[RowOrder]:
        """Up to format 5, a checkpoint has no hashes of rows. Each of its sets is taken to have had today's rows.

        Those are the rows of the set that has its digest, or else its data. If several do, its name decides.
        """
        earlier_sets = data_by_name("data", Settings.of({"data": then["data"]}).data.data)
        digests = itertools.chain(stored_digests.get("data", "").split(), itertools.repeat(""))
        orders = []
        for (name, data), digest in zip(earlier_sets.items(), digests, strict=False):
            candidates = [prompts for prompts in self.training if digest and prompts.rows.format_5_digest == digest]
            candidates = candidates or [prompts for prompts in self.training if prompts.rows.name == data]
            has_its_name = [prompts for prompts in self.training if prompts.name == name]
            if not digest and not candidates:  # format 1 has none
                candidates = has_its_name
            candidates = [prompts for prompts in candidates if prompts.name == name] or candidates
            rows = candidates[0].hashes() if candidates else np.zeros(0, ROW_HASHES)
            orders.append(RowOrder(name=name, data=data, rows=rows, shuffle=Shuffle(seed=then["seed"])))
        return orders
