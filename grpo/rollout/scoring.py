"""Scoring the completions that this rank owns. A group that several ranks have sampled is scored whole by one."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple

from grpo.data.messages import Messages
from grpo.data.prompts import Prompt
from grpo.rewards.functions import Outcome, RewardRequest
from grpo.rewards.pool import RewardPool, Score
from grpo.types import StoppedError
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
    met_a_limit: bool
    failure: str  # why the episode has failed, and is not to be scored


class Scoring:
    """Of one round of sampling. Building it and `finish` are collective."""

    def __init__(self, rewards: RewardPool, world: World, prompts: dict[int, Prompt], step: int) -> None:
        """`prompts` are those of the groups that this rank has samples of."""
        self.rewards = rewards
        self.world = world
        self.prompts = prompts
        self.step = step
        self.scorer_of_shared_group = self._find_shared_groups() if rewards.needs_whole_groups else {}
        self.held_back: dict[int, list[CompletionToScore]] = defaultdict(list)  # by the rank that is to score them
        self.started: list[tuple[list[CompletionToScore], Future[list[Score]]]] = []
        self.failed: list[CompletionToScore] = []
        self.waited_seconds = 0.0
        self.overruns = 0  # on all ranks

    def _find_shared_groups(self) -> dict[int, int]:
        owners = defaultdict(list)
        for rank, groups in enumerate(self.world.all_gather(list(self.prompts))):
            for group in groups:
                owners[group].append(rank)
        return {group: ranks[group % len(ranks)] for group, ranks in owners.items() if len(ranks) > 1}

    def add(self, completions: list[CompletionToScore]) -> None:
        """All of one group that this rank owns. Unless the group is shared, their scoring starts at once."""
        group = completions[0].group
        failed = [completion for completion in completions if completion.failure]
        self.failed += failed
        self.rewards.release([completion.episode for completion in failed])
        completions = [completion for completion in completions if not completion.failure]
        if not completions:
            return
        if group in self.scorer_of_shared_group:
            self.held_back[self.scorer_of_shared_group[group]] += completions
        else:
            self._start(completions)

    def finish(self, is_stopped: bool, should_stop: Callable[[], bool]) -> dict[tuple[int, int], Score]:
        """This rank's scores, by group and sample. Raises StoppedError on every rank if any was told to stop."""
        if self.scorer_of_shared_group:
            self._raise_if_any_stopped(is_stopped)
            self._start_shared_groups()
        self._raise_if_any_stopped(is_stopped or not self._wait(should_stop))

        by_owner: dict[int, dict[tuple[int, int], Score]] = defaultdict(dict)
        for completions, future in self.started:
            for completion, score in zip(completions, future.result(), strict=True):
                by_owner[completion.owner][completion.group, completion.sample] = score
        scores: dict[tuple[int, int], Score] = {}
        for failed in sorted(self.failed, key=lambda completion: (completion.group, completion.sample)):
            scores[failed.group, failed.sample] = Score(None, {}, {}, is_correct=False, failure=failed.failure)
        for received in self.world.exchange([(of_owner, [owner]) for owner, of_owner in by_owner.items()]):
            scores |= received
        self._report_failures(list(scores.values()))
        return scores

    def _start(self, completions: list[CompletionToScore]) -> None:
        prompt = self.prompts[completions[0].group]
        request = RewardRequest(
            row=prompt.row,
            completions=[completion.text for completion in completions],
            completion_ids=[completion.ids for completion in completions],
            step=self.step,
            starts_in_thinking=all(completion.starts_in_thinking for completion in completions),
            messages=[completion.messages for completion in completions if completion.messages],
            episodes=[completion.episode for completion in completions],
            own_outcomes=[self._own_outcome(completion) for completion in completions],
        )
        scores = self.rewards.submit(request)
        scores.add_done_callback(lambda _: self.rewards.release(request.episodes))
        self.started.append((completions, scores))

    def _own_outcome(self, completion: CompletionToScore) -> Outcome:
        """An episode that ends on a limit is trained on. If nothing at all gives it a reward, that is 0."""
        if completion.met_a_limit and not completion.own_outcome.numbers and not self.rewards.settings.reward:
            return Outcome({"score": 0.0}, {})
        return completion.own_outcome

    def _start_shared_groups(self) -> None:
        by_group = defaultdict(list)
        for received in self.world.exchange([(held, [scorer]) for scorer, held in self.held_back.items()]):
            for completion in received:
                by_group[completion.group].append(completion)
        for completions in by_group.values():
            self._start(sorted(completions, key=lambda completion: completion.sample))

    def _raise_if_any_stopped(self, is_stopped: bool) -> None:
        if any(self.world.all_gather(is_stopped)):
            raise StoppedError

    def _wait(self, should_stop: Callable[[], bool]) -> bool:
        """Returns False if it was stopped."""
        started = time.perf_counter()
        while wait([future for _, future in self.started], timeout=STOP_POLL_SECONDS).not_done:
            if should_stop():
                return False
        self.waited_seconds = time.perf_counter() - started
        return True

    def _report_failures(self, scores: list[Score]) -> None:
        failures = [score.failure for score in scores if score.failure]
        by_rank = self.world.all_gather((len(scores), len(failures), self.rewards.overruns, failures[:1]))
        self.rewards.overruns = 0
        totals, failed, overruns, examples = zip(*by_rank, strict=True)
        self.overruns = sum(overruns)
        if self.overruns:
            log.warning(
                "%s of a reward met --reward-timeout. A group that is too slow is scored one by one.",
                counted(self.overruns, "call"),
            )
        if not sum(failed):
            return
        (example,) = next(filter(None, examples))
        share = f"{sum(failed)} of {sum(totals)} completions could not be scored"
        if sum(failed) > self.rewards.settings.max_reward_failures * sum(totals):
            raise RewardsFailedError(f"{share}, which is above --max-reward-failures. The first:\n{example}")
        log.warning("%s, and are left out. The first:\n%s", share, example)
