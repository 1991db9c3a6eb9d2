"""Stretches of steps, and how a sentence names them."""

from collections.abc import Iterable
from typing import NamedTuple

MOST_NAMED = 3  # stretches


class StepRange(NamedTuple):
    first: int
    last: int

    def __str__(self) -> str:
        if self.first == self.last:
            return str(self.first)
        return f"{self.first} to {self.last}"


def joined_ranges(ranges: Iterable[StepRange]) -> list[StepRange]:
    """Sorts the ranges, and joins those that touch or overlap."""
    joined: list[StepRange] = []
    for first, last in sorted(ranges):
        if joined and first <= joined[-1].last + 1:
            joined[-1] = StepRange(joined[-1].first, max(last, joined[-1].last))
        else:
            joined.append(StepRange(first, last))
    return joined


def ranges_of(steps: Iterable[int]) -> list[StepRange]:
    return joined_ranges(StepRange(step, step) for step in steps)


def named_steps(ranges: list[StepRange]) -> str:
    """Returns, for example, "step 5", "steps 5 to 8 and 12" or "steps 5 to 90, on and off"."""
    if len(ranges) > MOST_NAMED:
        return f"steps {ranges[0].first} to {ranges[-1].last}, on and off"
    if ranges[0].first == ranges[-1].last:
        return f"step {ranges[0]}"
    return f"steps {listed([str(each) for each in ranges])}"


def listed(names: list[str], most: int = MOST_NAMED) -> str:
    """Returns, for example, "a, b and c" or "a, b and 7 more"."""
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
