"""The scheduler of one step. There is no controller: every rank has a ledger, and gives it all ranks' reports.

It reads no clock and draws no random number, so all ranks come to the same orders.
"""

from collections.abc import Callable
from statistics import fmean

from grpo.rollout.scheduling.cluster import Cluster
from grpo.rollout.scheduling.group_progress import GroupProgress
from grpo.rollout.scheduling.load_model import LoadModel
from grpo.rollout.scheduling.moves import plan_moves
from grpo.rollout.scheduling.placement import Placement
from grpo.rollout.scheduling.rank_reports import Orders, RankReport
from grpo.rollout.scheduling.selection import ChosenGroups, OnPolicySelection, PartialSelection, Selection, StepGoal
from grpo.types import Forecast

# Until a step has shown better.
FIRST_TYPICAL_SHARE = 0.25  # of --max-new-tokens
FIRST_USABLE_SHARE = 0.5


class Ledger:
    def __init__(
        self,
        *,
        goal: StepGoal,
        cluster: Cluster,
        max_new_tokens: int,
        forecast: Forecast | None,
        carried: list[GroupProgress],
        open_group: Callable[[], GroupProgress],
    ) -> None:
        """`open_group` draws the next prompt."""
        self.goal = goal
        self.cluster = cluster
        self.open_group = open_group
        self.forecast = forecast or Forecast(FIRST_TYPICAL_SHARE * max_new_tokens, FIRST_USABLE_SHARE)
        self.load_model = LoadModel(
            cost=cluster.replica.cost,
            typical_tokens=max(self.forecast.typical_tokens, 1),
            max_new_tokens=max_new_tokens,
        )
        self.placement = Placement(cluster, self.load_model)
        self.selection: Selection = OnPolicySelection(goal, self.forecast.usable_share)
        if goal.max_staleness:
            self.selection = PartialSelection(goal)
        self.groups = {group.id: group for group in carried}  # those that are open
        self.has_moves_under_way = False
        self.chosen: ChosenGroups | None = None  # once this is known, sampling stops
        self.is_over = False  # the chosen groups are scored too

    def read(self, reports: list[RankReport]) -> Orders:
        """`reports` are by rank, and each was made after its rank had carried out the last orders."""
        self._record(reports)
        orders = Orders()
        if self.chosen is None:
            orders.aborted = self._select()
        if self.chosen is None:
            self._share_out(reports, orders)
        elif not orders.aborted and not any(report.is_closing for report in reports):
            self.is_over = all(group.is_scored for group in self.chosen.finished)
        return orders

    def how_far(self) -> str:
        """For people. Any thread may ask."""
        groups = self._open_groups()
        played = sum(len(group.lengths) for group in groups)
        scored = sum(len(group.rewards) for group in groups)
        return f"{played:,} of {len(groups) * self.goal.group_size:,} episodes ended and {scored:,} scored"

    def next_forecast(self) -> Forecast:
        """Once the step is over."""
        assert self.chosen
        finished = self.chosen.finished
        typical_tokens = fmean(fmean(group.lengths) for group in finished)
        usable_share = fmean(group.verdict == "usable" for group in finished)
        return Forecast(typical_tokens, fmean([self.forecast.usable_share, usable_share]))

    def _record(self, reports: list[RankReport]) -> None:
        needs_unequal_rewards = self.goal.needs_unequal_rewards
        for report in reports:
            for group_id, tokens in report.played:
                self.groups[group_id].lengths.append(tokens)
                self.groups[group_id].judge(needs_unequal_rewards)
            for scored in report.scored:
                self.groups[scored.group].rewards.append(scored)
                self.groups[scored.group].judge(needs_unequal_rewards)

    def _select(self) -> list[int]:
        """Opens and closes groups. Returns those that are aborted."""
        aborted = [group.id for group in self.selection.surplus(self._open_groups())]
        for group_id in aborted:
            del self.groups[group_id]
        for _ in range(self.selection.missing(self._open_groups())):
            group = self.open_group()
            self.groups[group.id] = group
        self.chosen = self.selection.choice(self._open_groups())
        return aborted

    def _open_groups(self) -> list[GroupProgress]:
        return list(self.groups.values())

    def _share_out(self, reports: list[RankReport], orders: Orders) -> None:
        cluster = self.cluster
        by_rank = [report.load for report in reports]
        by_replica = cluster.by_replica(by_rank)
        candidates = [group for group in self.groups.values() if not group.is_rejected]
        needed = candidates[: self.goal.groups]
        spare = candidates[self.goal.groups :]
        if not cluster.schedules_requests:  # no engine's room limits what starts, and each episode may hold a sandbox
            spare = [group for group in spare if group.verdict == "pending"][: self.goal.groups]
        open_episodes = sum(report.open_episodes for report in reports)
        orders.starts = self.placement.place(needed, spare, by_replica, open_episodes)

        # New work evens the loads out for nothing. And a request that is on its way is in no one's load.
        if cluster.schedules_requests and not orders.starts and not self.has_moves_under_way:
            orders.moves = plan_moves(cluster, by_rank, by_replica, self.load_model)
        self.has_moves_under_way = bool(orders.moves)
