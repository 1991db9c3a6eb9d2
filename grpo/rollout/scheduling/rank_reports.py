"""What the ranks tell each other while they sample, and what follows from it.

An episode is known by its group's id and its sample.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

EpisodeKey = tuple[int, int]


class Load(NamedTuple):
    """The episodes that a rank, or a replica, is playing."""

    episodes: int = 0
    tokens: float = 0  # of the cache, that they are expected to take
    seconds: float = 0  # that they are expected to add to the replica's steps from now on


class ReportedReward(NamedTuple):
    """What the scheduler learns of a scored episode."""

    group: int
    reward: float | None
    own_reward: float = 0.0  # the part of it that the agent or the environment gave
    is_stalled: bool = False  # it ended on a limit without that part, which its group has yet to settle


class RankReport(NamedTuple):
    load: Load
    played: list[tuple[int, int]]  # since the last report: each episode's group, and its sampled tokens
    scored: list[ReportedReward]  # since the last report
    open_episodes: int = 0  # as --max-concurrent-episodes counts them
    is_closing: bool = False  # an episode has ended, and its environment is not yet closed
    is_told_to_stop: bool = False


class Move(NamedTuple):
    """A rank is to hand requests to a rank of another replica."""

    taker: int
    seconds: float  # by which its replica has more to do than the taker's


@dataclass(kw_only=True)
class Orders:
    """For all ranks. Each carries out its own."""

    starts: dict[int, list[EpisodeKey]] = field(default_factory=dict)  # by rank
    moves: dict[int, Move] = field(default_factory=dict)  # by the rank that gives
    aborted: list[int] = field(default_factory=list)  # groups
