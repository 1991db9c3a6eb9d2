"""A rank's worker processes for episodes. It holds each episode to its time limit, and outlives any worker.

All state belongs to the thread that calls `events`. Other threads reach it through the inbox.
"""

import itertools
import logging
import queue
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from grpo.episodes.episode_setup import EpisodeSetup
from grpo.episodes.episode_worker import POLL_SECONDS, EpisodeWorker, InboxItem, WorkerLost
from grpo.episodes.protocol import (
    AgentEvent,
    CancelEpisode,
    EnvironmentsScored,
    EpisodeClosed,
    EpisodeFinished,
    LoopBlocked,
    ReleaseEnvironment,
    ScoreEnvironments,
    StartEpisode,
    TurnAnswer,
    TurnRequest,
)
from grpo.rewards.functions import RewardRequest
from grpo.rewards.serve import CallFailure, CallResult

log = logging.getLogger(__name__)

CLOSE_SECONDS = (5.0, 60.0)  # that close() may take: --episode-timeout, within these bounds
REWARD_GRACE_SECONDS = 2  # a reward is cut off in its process, unless that is blocked


class _EnvironmentRewardCall(NamedTuple):
    spec: str
    request: RewardRequest
    result: Future[CallResult]


@dataclass(kw_only=True)
class _OpenEpisode:
    """It is "being scored" only where a reward reads its live environment. Otherwise it goes straight to closing."""

    worker: EpisodeWorker
    stage: Literal["playing", "being scored", "closing"] = "playing"
    turns_in_engine: int = 0
    seconds_left: float
    deducted_until: float


class AgentPool:
    def __init__(self, setup: EpisodeSetup, workers: int, numbers: Iterator[int] | None = None) -> None:
        """Its episodes get `numbers`, which other pools may share."""
        self.setup = setup
        self.worker_count = workers
        self.inbox = queue.SimpleQueue[InboxItem]()
        self.workers = [EpisodeWorker(setup, self.inbox) for _ in range(workers)]
        self.ending_workers: list[EpisodeWorker] = []
        self.numbers = numbers or itertools.count()
        self.episodes: dict[int, _OpenEpisode] = {}
        self.lost_while_scored: set[int] = set()  # their rewards may still call, and must be answered
        self.latest_group: tuple[int, EpisodeWorker] | None = None
        self.outgoing: list[AgentEvent] = []
        self.clocks_checked = 0.0
        self.warnings: set[str] = set()

    @property
    def open_episodes(self) -> int:
        return len(self.episodes) + len(self.lost_while_scored)

    @property
    def is_closing(self) -> bool:
        return any(episode.stage == "closing" for episode in self.episodes.values())

    def start(self, row: dict[str, Any], group: int) -> int:
        number = next(self.numbers)
        worker = self._worker_for(group)
        worker.episodes.add(number)
        timeout = self.setup.settings.episode_timeout
        self.episodes[number] = _OpenEpisode(worker=worker, seconds_left=timeout, deducted_until=time.monotonic())
        worker.process.send(StartEpisode(number, row))
        return number

    def _worker_for(self, group: int) -> EpisodeWorker:
        """A group stays in one process, so that a row which crashes it takes few other rows with it."""
        usable = [worker for worker in self.workers if not worker.is_retired]
        while len(usable) < self.worker_count:
            usable.append(EpisodeWorker(self.setup, self.inbox))
            self.workers.append(usable[-1])
        if not self.latest_group or self.latest_group[0] != group or self.latest_group[1] not in usable:
            self.latest_group = (group, min(usable, key=lambda worker: len(worker.episodes)))
        return self.latest_group[1]

    def answer(self, answer: TurnAnswer) -> None:
        episode = self.episodes.get(answer.episode)
        if episode and episode.stage == "playing":
            self._deduct_own_time(answer.episode, time.monotonic())
            episode.turns_in_engine -= 1
            episode.worker.process.send(answer)

    def cancel(self, number: int) -> None:
        self.lost_while_scored.discard(number)
        episode = self.episodes.get(number)
        if episode and episode.stage != "closing":
            episode.worker.process.send(CancelEpisode(number))
            self._begin_closing(episode)

    def close_episodes(self) -> None:
        self.lost_while_scored.clear()
        for number in self.episodes:
            self.cancel(number)
        while self.episodes:
            self.events(POLL_SECONDS)

    def close(self) -> None:
        self.close_episodes()
        for worker in list(self.workers):
            self._end(worker)
        for worker in self.ending_workers:
            worker.thread.join()

    # From any thread

    def score(self, spec: str, request: RewardRequest) -> Future[CallResult]:
        call = _EnvironmentRewardCall(spec, request, Future())
        self.inbox.put(InboxItem(None, call, time.monotonic()))
        return call.result

    def release(self, episodes: list[int]) -> None:
        for number in episodes:
            self.inbox.put(InboxItem(None, ReleaseEnvironment(number), time.monotonic()))

    # The inbox

    def events(self, wait_seconds: float) -> list[AgentEvent]:
        try:
            self._receive(self.inbox.get(timeout=wait_seconds))
            for _ in range(self.inbox.qsize()):
                self._receive(self.inbox.get())
        except queue.Empty:
            pass
        if time.monotonic() > self.clocks_checked + POLL_SECONDS:
            self._check_clocks()
        events = self.outgoing
        self.outgoing = []
        return events

    def _receive(self, item: InboxItem) -> None:
        worker, message, arrived = item
        if isinstance(message, _EnvironmentRewardCall):
            self._start_reward_call(message)
        elif isinstance(message, WorkerLost) and worker in self.workers:
            self._lose(worker, message)
        elif isinstance(message, EnvironmentsScored) and worker and message.call in worker.reward_calls:
            self._finish_reward_call(worker, message.call, message.result)
        elif isinstance(message, LoopBlocked) and worker:
            worker.blocked_by = message.episode
            if message.where:
                advice = "Await it, or move it to a plain function, which gets a thread."
                self._warn_once("Async code blocks the other episodes of its process.", f"{advice}\n{message.where}")
        elif isinstance(message, ReleaseEnvironment) and message.episode in self.lost_while_scored:
            self.lost_while_scored.remove(message.episode)
        elif getattr(message, "episode", None) in self.episodes:
            self._deduct_own_time(message.episode, arrived)
            self._receive_for_episode(message)

    def _receive_for_episode(self, message: AgentEvent | EpisodeClosed | ReleaseEnvironment) -> None:
        episode = self.episodes[message.episode]
        if isinstance(message, EpisodeClosed):
            if message.error:
                self._warn_once("An environment's close() failed.", message.error)
            self._forget(message.episode)
        elif isinstance(message, ReleaseEnvironment):
            if episode.stage == "being scored":
                episode.worker.process.send(message)
                self._begin_closing(episode)
        elif episode.stage == "playing":
            self.outgoing.append(message)
            if isinstance(message, TurnRequest):  # which gets an answer even if it is abandoned
                episode.turns_in_engine += 1
            elif isinstance(message, EpisodeFinished) and self.setup.environment_rewards:
                episode.stage = "being scored"
            elif isinstance(message, EpisodeFinished):
                self._begin_closing(episode)

    def _start_reward_call(self, call: _EnvironmentRewardCall) -> None:
        assert self.setup.rewards
        if not all(number in self.episodes for number in call.request.episodes):
            call.result.set_result(CallFailure("The environment was lost with its worker process."))
            return
        worker = self.episodes[call.request.episodes[0]].worker
        number = next(self.numbers)
        timeout = self.setup.rewards.settings.reward_timeout * call.request.timeouts_allowed
        deadline = time.monotonic() + timeout + REWARD_GRACE_SECONDS
        worker.reward_calls[number] = (call.result, deadline)
        worker.process.send(ScoreEnvironments(number, call.spec, call.request))

    def _finish_reward_call(self, worker: EpisodeWorker, number: int, result: CallResult) -> None:
        future, _ = worker.reward_calls.pop(number)
        if isinstance(result, CallFailure) and result.is_overrun:
            worker.is_retired = True
        if not future.cancelled():
            future.set_result(result)

    # Time limits

    def _deduct_own_time(self, number: int, until: float) -> None:
        """Only for the time that the episode has spent in its own code."""
        episode = self.episodes[number]
        worker = episode.worker
        waits_for_worker = not worker.is_loaded or worker.blocked_by not in (None, number)
        waits_for_rank = episode.turns_in_engine > 0 or episode.stage == "being scored"
        if until > episode.deducted_until:
            if not waits_for_worker and not waits_for_rank:
                episode.seconds_left -= until - episode.deducted_until
            episode.deducted_until = until

    def _check_clocks(self) -> None:
        now = time.monotonic()
        self.clocks_checked = now
        for number, episode in list(self.episodes.items()):
            if number in self.episodes:
                self._deduct_own_time(number, now)
                if episode.seconds_left < 0:
                    self._time_out(number)
        for worker in list(self.workers):
            for number, (_, deadline) in list(worker.reward_calls.items()):
                if now > deadline and self.setup.rewards:
                    overrun = CallFailure.overrun(self.setup.rewards.settings.reward_timeout)
                    self._finish_reward_call(worker, number, overrun)
            if worker.blocked_by is not None and worker.blocked_by not in worker.episodes:
                self._lose(worker, WorkerLost("crash", "Code of an episode that had ended blocked its process."))

    def _time_out(self, number: int) -> None:
        episode = self.episodes[number]
        episode.worker.is_retired = True
        if episode.stage == "playing":
            why = f"It spent more than {self.setup.settings.episode_timeout:g} s in its own code (--episode-timeout)."
            self.outgoing.append(EpisodeFinished(number, "timeout", why))
            self.cancel(number)
        else:
            self._warn_once("An episode took too long to close.", "Its worker process is replaced.")
            self._forget(number)

    def _begin_closing(self, episode: _OpenEpisode) -> None:
        shortest, longest = CLOSE_SECONDS
        episode.stage = "closing"
        episode.turns_in_engine = 0
        episode.seconds_left = min(max(self.setup.settings.episode_timeout, shortest), longest)
        episode.deducted_until = time.monotonic()

    # Endings

    def _forget(self, number: int) -> None:
        worker = self.episodes.pop(number).worker
        worker.episodes.remove(number)
        if worker.is_retired and not worker.episodes:
            self._end(worker)

    def _lose(self, worker: EpisodeWorker, lost: WorkerLost) -> None:
        for number in sorted(worker.episodes):
            stage = self.episodes.pop(number).stage
            if stage == "playing":
                self.outgoing.append(EpisodeFinished(number, lost.ending, lost.why))
            elif stage == "being scored":
                self.lost_while_scored.add(number)
        worker.episodes.clear()
        self._end(worker)

    def _end(self, worker: EpisodeWorker) -> None:
        for number in list(worker.reward_calls):
            self._finish_reward_call(worker, number, CallFailure("Its worker process has ended."))
        worker.is_to_end.set()
        self.workers.remove(worker)
        self.ending_workers = [*(other for other in self.ending_workers if other.thread.is_alive()), worker]

    def _warn_once(self, problem: str, detail: str) -> None:
        if problem not in self.warnings:
            self.warnings.add(problem)
            log.warning("%s %s", problem, detail)
