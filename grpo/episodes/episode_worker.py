"""A rank's end of one worker process that plays episodes."""

import queue
import threading
import time
from concurrent.futures import Future
from typing import Any, NamedTuple

from grpo.episodes.episode_setup import EpisodeSetup
from grpo.episodes.protocol import (
    Ending,
)
from grpo.rewards.serve import CallResult
from grpo.workers.process_handle import WorkerDiedError
from megatron_bridge.errors import UserError

POLL_SECONDS = 0.1


class InboxItem(NamedTuple):
    sender: "EpisodeWorker | None"  # None for a thread of this rank
    message: Any
    arrived: float


class WorkerLost(NamedTuple):
    ending: Ending
    why: str


class EpisodeWorker:
    """A process, and the thread that puts its messages into the inbox."""

    def __init__(self, setup: EpisodeSetup, inbox: queue.SimpleQueue[InboxItem]) -> None:
        self.process = setup.start_worker()
        self.inbox = inbox
        self.episodes: set[int] = set()
        self.reward_calls: dict[int, tuple[Future[CallResult], float]] = {}  # each with its deadline
        self.is_loaded = False
        self.is_retired = False  # a call hangs in it, so it takes no new episode, and is ended after its last
        self.blocked_by: int | None = None
        self.is_to_end = threading.Event()
        self.thread = threading.Thread(target=self._read, name="episodes", daemon=True)
        self.thread.start()

    def _read(self) -> None:
        try:
            self.process.wait_until_loaded(self.is_to_end.is_set)
            self.is_loaded = True
            while not self.is_to_end.is_set():
                if message := self.process.receive(POLL_SECONDS):
                    self._post(message)
        except WorkerDiedError:
            self._post(WorkerLost("crash", f"Its worker process died, with status {self.process.end()}."))
        except UserError as error:  # it loaded at the launch, so its file has changed since
            self._post(WorkerLost("error", str(error)))
        finally:
            self.process.end()

    def _post(self, message: object) -> None:
        self.inbox.put(InboxItem(self, message, time.monotonic()))
