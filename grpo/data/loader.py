"""Which prompts come next. The order follows from the seed, so one number says where a run is."""

from dataclasses import dataclass, replace

import numpy as np

from grpo.data.prompts import Prompt, Tokenizer
from grpo.data.row_store import RowSource
from megatron_bridge.errors import UserError
from megatron_bridge.packing.sequence import Ids

SCAN = 1000  # if this many rows, from all over the data, are too long, the limit is wrong


@dataclass(frozen=True)
class PromptSet:
    """Some rows of a source, without those that are too long."""

    name: str
    rows: RowSource
    indices: Ids
    tokenizer: Tokenizer
    max_tokens: int

    def get(self, index: int) -> Prompt | None:
        prompt = self.tokenizer.prompt(self.rows[int(index)])
        if len(prompt.ids) > self.max_tokens:
            return None
        return replace(prompt, row_number=int(index))

    def all(self) -> list[Prompt]:
        return list(filter(None, map(self.get, self.indices)))

    def check(self) -> None:
        sample = self.indices[:: len(self.indices) // SCAN + 1]
        if not any(self.get(index) for index in sample):
            shortest = min(len(self.tokenizer.prompt(self.rows[int(index)]).ids) for index in sample)
            raise UserError(
                f"The prompts of {self.rows.name} have {shortest} tokens or more, and --max-prompt-tokens is "
                f"{self.max_tokens}. Raise it."
            )


class DataLoader:
    """Each epoch visits every row once, in an order of its own. A step may span two epochs."""

    def __init__(self, prompts: PromptSet, seed: int, position: int = 0) -> None:
        self.prompts = prompts
        self.seed = seed
        self.position = position  # rows drawn so far, dropped ones included
        self.epoch = -1
        self.order = prompts.indices

    @property
    def epochs(self) -> float:
        return self.position / len(self.order)

    def draw(self, count: int) -> tuple[list[Prompt], int]:
        """The next prompts, and how many were dropped on the way for being too long."""
        drawn = list[Prompt]()
        start = self.position
        while len(drawn) < count:
            epoch, at = divmod(self.position, len(self.order))
            if epoch != self.epoch:
                self.epoch = epoch
                self.order = np.random.default_rng([self.seed, epoch]).permutation(self.prompts.indices)
            self.position += 1
            if prompt := self.prompts.get(self.order[at]):
                drawn.append(prompt)
        return drawn, self.position - start - count
