"""Scoring episodes in the background, as they are played."""

import logging
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple

from grpo.data.messages import Messages
from grpo.rewards.functions import Outcome, RewardRequest
from grpo.rewards.pool import RewardPool, Score
from grpo.rewards.trl_messages import with_parsed_messages
from grpo.rollout.players import PlayersByTask
from grpo.rollout.prompt_queue import Group
from grpo.rollout.scheduling.rank_reports import ReportedReward
from megatron_bridge.errors import UserError, counted
from megatron_bridge.parallel.world import World

log = logging.getLogger(__name__)

STOP_POLL_SECONDS = 0.2


class RewardsFailedError(UserError):
    """Raised on all ranks at the same point."""


class CompletionToScore(NamedTuple):
    group: int
    sample: int
    owner: int
    text: str  # the last reply
    ids: list[int]
    starts_in_thinking: bool
    messages: Messages | None  # all after the prompt; None for a single turn
    episode: int  # its number on its owner
    own_outcome: Outcome
    is_stalled: bool  # it ended on a limit, and its agent or environment gave no reward
    failure: str  # why the episode has failed, and is not to be scored

    def reported(self, score: Score) -> ReportedReward:
        return ReportedReward(self.group, score.reward, self.own_outcome.numbers.get("score", 0.0), self.is_stalled)


class ScoredEpisode(NamedTuple):
    group: int
    sample: int
    score: Score


class _Call(NamedTuple):
    completions: list[CompletionToScore]
    scores: Future[list[Score]]


class Scoring:
    """Of one rank. Where a reward compares a group's episodes, one rank is given them all."""

    def __init__(self, players: PlayersByTask) -> None:
        self.players = players
        self.gathered: dict[int, list[CompletionToScore]] = defaultdict(list)  # by group
        self.calls: list[_Call] = []
        self.evaluated_step: int | None = None  # in an evaluation, the step that the weights have reached

    def scorer_of(self, completion: CompletionToScore, group: Group, ranks: int) -> int:
        """A reward that reads live environments runs beside them, and their group is never split."""
        if self._at_once(group) == 1 or self._rewards_of(group).environment_rewards:
            return completion.owner
        return completion.group % ranks

    def add(self, completion: CompletionToScore, group: Group) -> None:
        self.gathered[group.id].append(completion)
        if len(self.gathered[group.id]) < self._at_once(group):
            return
        completions = sorted(self.gathered.pop(group.id), key=lambda completion: completion.sample)
        if failed := [completion for completion in completions if completion.failure]:
            self._fail(failed, group)
        if others := [completion for completion in completions if not completion.failure]:
            self._start(others, group)

    def wait(self, should_stop: Callable[[], bool]) -> None:
        while wait([call.scores for call in self.calls], timeout=STOP_POLL_SECONDS).not_done and not should_stop():
            pass

    def take(self) -> list[tuple[CompletionToScore, Score]]:
        """Those that have been scored since the last call."""
        scored: list[tuple[CompletionToScore, Score]] = []
        under_way = []
        for call in self.calls:
            if call.scores.done():
                scored += zip(call.completions, call.scores.result(), strict=True)
            else:
                under_way.append(call)
        self.calls = under_way
        return scored

    def forget(self, groups: list[Group]) -> None:
        """Calls that wait for a worker are cancelled. One that is under way runs to its end, unheeded."""
        rewards_by_group = {group.id: self._rewards_of(group) for group in groups}
        for group_id, rewards in rewards_by_group.items():
            rewards.release([completion.episode for completion in self.gathered.pop(group_id, [])])
        kept = []
        for call in self.calls:
            group_id = call.completions[0].group
            if group_id not in rewards_by_group:
                kept.append(call)
            elif not rewards_by_group[group_id].environment_rewards:  # an environment stays open until it has returned
                call.scores.cancel()
        self.calls = kept

    def _rewards_of(self, group: Group) -> RewardPool:
        return self.players[group.prompt.task].rewards

    def _at_once(self, group: Group) -> int:
        players = self.players[group.prompt.task]
        return players.params.group_size if players.rewards.needs_whole_groups else 1

    def _fail(self, completions: list[CompletionToScore], group: Group) -> None:
        self._rewards_of(group).release([completion.episode for completion in completions])
        scores = Future[list[Score]]()
        scores.set_result([Score(None, {}, {}, is_correct=False, failure=each.failure) for each in completions])
        self.calls.append(_Call(completions, scores))

    def _start(self, completions: list[CompletionToScore], group: Group) -> None:
        rewards = self._rewards_of(group)
        request = RewardRequest(
            row=group.prompt.row,
            completions=[completion.text for completion in completions],
            completion_ids=[completion.ids for completion in completions],
            global_step=group.first_step - 1 if self.evaluated_step is None else self.evaluated_step,
            starts_in_thinking=[completion.starts_in_thinking for completion in completions],
            messages=[completion.messages for completion in completions if completion.messages],
            episodes=[completion.episode for completion in completions],
            own_outcomes=[_own_outcome(completion, rewards) for completion in completions],
        )
        if rewards.needs_whole_groups:  # a user's function in TRL's form is among them
            request = with_parsed_messages(request, group.prompt, self.players[group.prompt.task].chat_format.tokenizer)
        scores = rewards.submit(request)
        scores.add_done_callback(lambda _: rewards.release(request.episodes))
        self.calls.append(_Call(completions, scores))


def _own_outcome(completion: CompletionToScore, rewards: RewardPool) -> Outcome:
    """A stalled episode is trained on even if no reward is named. It has 0 until `with_stall_reward` lowers that."""
    if completion.is_stalled and not rewards.settings.reward:
        return completion.own_outcome._replace(numbers={"score": 0.0})
    return completion.own_outcome


def with_stall_reward(score: Score, stall_reward: float, rewards: RewardPool) -> Score:
    """The score of a stalled episode, once the other episodes have settled its own reward."""
    if score.reward is None or not stall_reward:
        return score
    own_name = rewards.names[-1]
    return score._replace(reward=score.reward + stall_reward, parts=score.parts | {own_name: stall_reward})


def report_failures(scores: list[Score], players: PlayersByTask, world: World) -> int:
    """Of this rank's share of a step's scores. Returns how many calls met --reward-timeout on all ranks. Collective."""
    failures = [score.failure for score in scores if score.failure]
    own_overruns = 0
    for rewards in (of_task.rewards for of_task in players.values()):
        own_overruns += rewards.overruns
        rewards.overruns = 0
    most_failures = next(iter(players.values())).rewards.settings.max_reward_failures  # the same in every task
    by_rank = world.all_gather((len(scores), len(failures), own_overruns, failures[:1]))
    totals, failed, overruns, examples = zip(*by_rank, strict=True)
    if sum(overruns):
        log.warning(
            "%s of a reward met --reward-timeout. A group that is too slow is scored again, with more time.",
            counted(sum(overruns), "call"),
        )
    if sum(failed):
        (example,) = next(filter(None, examples))
        share = f"{sum(failed)} of {sum(totals)} completions could not be scored"
        if sum(failed) > most_failures * sum(totals):
            raise RewardsFailedError(f"{share}, which is above --max-reward-failures. The first:\n{example}")
        log.warning("%s, and are left out. The first:\n%s", share, example)
    return int(sum(overruns))
