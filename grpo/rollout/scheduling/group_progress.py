"""How far a group is."""

from dataclasses import dataclass, field
from typing import Literal

from grpo.rollout.scheduling.rank_reports import ReportedReward

# "usable" is all that a step needs to know. Only dynamic sampling finds a group "uniform", or "failed" in every reward.
Verdict = Literal["pending", "usable", "uniform", "failed"]


@dataclass(kw_only=True)
class GroupProgress:
    id: int
    first_step: int  # in which it began
    prompt_tokens: int
    size: int
    waiting: list[int]  # the samples that no rank has started
    lengths: list[int] = field(default_factory=list)  # of the episodes that are played
    rewards: list[ReportedReward] = field(default_factory=list)  # of those that are scored
    verdict: Verdict = "pending"

    @property
    def has_begun(self) -> bool:
        return len(self.waiting) < self.size

    @property
    def is_played(self) -> bool:
        return len(self.lengths) == self.size

    @property
    def is_scored(self) -> bool:
        return len(self.rewards) == self.size

    @property
    def is_rejected(self) -> bool:
        return self.verdict in ("uniform", "failed")

    @property
    def stall_reward(self) -> float:
        """The own reward of a stalled episode: the lower of 0 and the group's lowest, so that stalling never pays."""
        return min([0.0, *(scored.own_reward for scored in self.rewards if scored.reward is not None)])

    def judge(self, needs_unequal_rewards: bool) -> None:
        """With `needs_unequal_rewards`, a group is usable only if its rewards differ."""
        if not needs_unequal_rewards and self.is_played:
            self.verdict = "usable"
        if needs_unequal_rewards and self.is_scored:
            verdicts: tuple[Verdict, ...] = ("failed", "uniform", "usable")
            self.verdict = verdicts[min(len(self._distinct_rewards()), 2)]

    def _distinct_rewards(self) -> set[float]:
        stall_reward = self.stall_reward
        return {
            scored.reward + stall_reward * scored.is_stalled for scored in self.rewards if scored.reward is not None
        }
