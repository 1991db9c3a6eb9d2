"""Scoring in the background, with weights. A failure is reported as one, and never becomes a reward of 0."""

import queue
import re
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from grpo.rewards.functions import Outcome, RewardRequest
from grpo.rewards.setup import RewardSetup
from grpo.rewards.worker import RewardWorker
from megatron_bridge.errors import UserError


class Score(NamedTuple):
    reward: float | None
    parts: dict[str, float]  # each reward before weighting, and its other numbers as "reward/number"
    failure: str | None = None


def check_rewards(setup: RewardSetup) -> None:
    """Load the rewards once, and raise if they can't be used on this data."""
    settings = setup.settings
    rewards = len(settings.reward)
    weights = len(settings.reward_weights)
    if not rewards or weights not in (0, rewards):
        raise UserError(
            f"--reward names {rewards} and --reward-weights has {weights}. Give one weight for each reward."
        )
    try:
        re.compile(settings.format_pattern)
    except re.error as error:
        raise UserError(f"--format-pattern is not a regular expression ({error}). Mend it.") from error
    worker = RewardWorker(setup)
    try:
        worker.wait_until_ready()
    finally:
        worker.close()


def _metric_names(specs: tuple[str, ...]) -> list[str]:
    """A function's name, or else its file's. Equal names get their place in --reward added."""
    names = []
    for spec in specs:
        names.append(Path(spec).stem if spec.endswith(".py") else spec.rpartition(":")[2])
    return [f"{name}_{place}" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]


class RewardPool:
    def __init__(self, setup: RewardSetup) -> None:
        settings = setup.settings
        self.settings = settings
        self.weights = settings.reward_weights or (1.0,) * len(settings.reward)
        self.names = _metric_names(settings.reward)
        self.workers = [RewardWorker(setup) for _ in range(settings.reward_workers)]
        self.idle: queue.SimpleQueue[RewardWorker] = queue.SimpleQueue()
        for worker in self.workers:
            self.idle.put(worker)
        self.threads = ThreadPoolExecutor(len(self.workers), "reward")

    def submit(self, request: RewardRequest) -> Future[list[Score]]:
        return self.threads.submit(self._score, request)

    def _score(self, request: RewardRequest) -> list[Score]:
        worker = self.idle.get()
        try:
            outcomes = [self._outcomes(worker, reward, request) for reward in range(len(self.names))]
        finally:
            self.idle.put(worker)
        return [self._combine(of_completion) for of_completion in zip(*outcomes, strict=True)]

    def _outcomes(self, worker: RewardWorker, reward: int, request: RewardRequest) -> list[Outcome]:
        result = worker.score(reward, request, self.settings.reward_timeout)
        if not isinstance(result, str):
            return result
        if len(request.completions) == 1:
            return [result]
        # One by one, so that only the completions that cause the failure are lost.
        return [self._outcomes(worker, reward, request.only(i))[0] for i in range(len(request.completions))]

    def _combine(self, outcomes: tuple[Outcome, ...]) -> Score:
        total = 0.0
        parts = dict[str, float]()
        for name, weight, outcome in zip(self.names, self.weights, outcomes, strict=True):
            if isinstance(outcome, str):
                return Score(None, {}, f"The reward {name} failed. {outcome}")
            if outcome is not None:
                total += weight * outcome["score"]
                parts |= {name if key == "score" else f"{name}/{key}": value for key, value in outcome.items()}
        return Score(total, parts) if parts else Score(None, {}, "Every reward returned None.")

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        for worker in self.workers:
            worker.close()
