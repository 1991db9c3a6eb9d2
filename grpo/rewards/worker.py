"""A thread that takes calls from a queue to one worker process, and holds each call to its time limit."""

import itertools
import queue
import threading
import time
from concurrent.futures import Future
from typing import NamedTuple

from grpo.rewards.functions import RewardRequest
from grpo.rewards.serve import CallFailure, CallResult
from grpo.rewards.setup import RewardSetup
from grpo.workers.process_handle import WorkerDiedError, WorkerProcess
from megatron_bridge.errors import UserError

MOST_ASYNC_CALLS = 256  # under way in one process
FEW_ASYNC_CALLS = 8  # among which a call that was late among more is tried again
ASYNC_GRACE_SECONDS = 2  # an async call is cut off in its process, unless it blocks the event loop
POLL_SECONDS = 0.05


class RewardCall(NamedTuple):
    spec: str
    request: RewardRequest
    result: Future[CallResult]
    beside: int = 0  # the calls that were under way when it was first sent
    is_retry: bool = False


class RewardWorker:
    """Its rewards are all plain, and run one call at a time; or they are all async, and their calls overlap."""

    def __init__(
        self, setup: RewardSetup, specs: list[str], is_async: bool, calls: queue.SimpleQueue[RewardCall]
    ) -> None:
        self.setup = setup
        self.specs = specs
        self.is_async = is_async
        self.calls = calls
        self.numbers = itertools.count()
        self.running: dict[int, RewardCall] = {}
        self.suspects: list[RewardCall] = []  # were running when a process was lost, and now run alone
        self.runs_a_suspect = False
        self.retries: list[RewardCall] = []
        self.capacity = MOST_ASYNC_CALLS if is_async else 1
        self.last_progress = 0.0
        self.is_closed = threading.Event()
        self.thread = threading.Thread(target=self._work, name="reward", daemon=True)
        self.thread.start()

    def close(self) -> None:
        self.is_closed.set()
        self.thread.join()

    def _work(self) -> None:
        while not self.is_closed.is_set():
            process = self.setup.start_worker(self.specs, self.is_async)
            try:
                process.wait_until_loaded()
                self._drive(process)
            except WorkerDiedError:
                self._blame(CallFailure(f"Its process died, with status {process.end()}."))
            except UserError as error:  # it loaded at the launch, so its file has changed since
                self._refuse_all(CallFailure(str(error)))
            finally:
                process.end()

    def _drive(self, process: WorkerProcess) -> None:
        """Until it is closed, or the process must be cut off."""
        grace = ASYNC_GRACE_SECONDS if self.is_async else 0
        while not self.is_closed.is_set():
            while call := self._next_call():
                if not self.running:
                    self.last_progress = time.monotonic()
                number = next(self.numbers)
                self.running[number] = call if call.is_retry else call._replace(beside=len(self.running))
                process.send((number, call.spec, call.request))
            if reply := process.receive(POLL_SECONDS if self.running else 0):
                number, result = reply
                self._finish(self.running.pop(number), result)
                self.last_progress = time.monotonic()
            elif self.running and time.monotonic() > self.last_progress + self._timeout() + grace:
                self._blame(CallFailure.overrun(self._timeout()))
                return

    def _timeout(self) -> float:
        """The longest time limit among the calls that are under way."""
        return self.setup.settings.reward_timeout * max(call.request.timeouts_allowed for call in self.running.values())

    def _finish(self, call: RewardCall, result: CallResult) -> None:
        """A judge that limits its own concurrency keeps calls waiting. If that made one late, fewer are sent."""
        is_late = isinstance(result, CallFailure) and result.is_overrun
        if is_late and call.beside >= FEW_ASYNC_CALLS and not call.is_retry:
            self.retries.append(call._replace(is_retry=True))
            return
        if call.is_retry and not is_late:
            self.capacity = max(min(self.capacity, call.beside // 2), FEW_ASYNC_CALLS)
        call.result.set_result(result)

    def _next_call(self) -> RewardCall | None:
        capacity = self.capacity
        if self.runs_a_suspect:
            capacity = 1
        elif self.retries or any(call.is_retry for call in self.running.values()):
            capacity = FEW_ASYNC_CALLS
        if len(self.running) >= capacity:
            return None
        self.runs_a_suspect = bool(self.suspects)
        if self.suspects:
            return self.suspects.pop()
        if self.retries:
            return self.retries.pop()
        try:
            call = self.calls.get(block=not self.running, timeout=POLL_SECONDS)
        except queue.Empty:
            return None
        return call if call.result.set_running_or_notify_cancel() else None

    def _blame(self, failure: CallFailure) -> None:
        lost = list(self.running.values())
        self.running.clear()
        if len(lost) == 1:
            lost[0].result.set_result(failure)
        else:
            self.suspects += lost

    def _refuse_all(self, failure: CallFailure) -> None:
        while not self.is_closed.is_set():
            if call := self._next_call():
                call.result.set_result(failure)
