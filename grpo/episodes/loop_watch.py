"""Finding the episode whose async code blocks the event loop, and interrupting it. This runs in a worker process."""

import asyncio
import contextvars
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType

from grpo.episodes.protocol import LoopBlocked

BLOCKED_SECONDS = 0.5
INTERRUPT = signal.SIGUSR2
EPISODE = contextvars.ContextVar[int]("episode")  # whose code a task runs


class LoopWatch:
    """The loop runs in the main thread, where signals arrive."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, send: Callable[[object], None], is_cancelled: Callable[[int], bool]
    ) -> None:
        self.loop = loop
        self.send = send
        self.is_cancelled = is_cancelled
        self.to_interrupt: asyncio.Task[object] | None = None
        signal.signal(INTERRUPT, self._on_signal)
        threading.Thread(target=self._watch, name="loop-watch", daemon=True).start()

    def _watch(self) -> None:
        while True:
            time.sleep(BLOCKED_SECONDS / 2)
            self._report_until_the_loop_responds()

    def _report_until_the_loop_responds(self) -> None:
        """It is blocked if it runs the same task at two checks in a row."""
        main_thread = threading.main_thread().ident
        assert main_thread
        has_responded = threading.Event()
        self.loop.call_soon_threadsafe(has_responded.set)
        task = asyncio.current_task(self.loop)
        blocker = None
        while not has_responded.wait(BLOCKED_SECONDS):
            earlier_task = task
            task = asyncio.current_task(self.loop)
            if task is None or task is not earlier_task:
                continue  # the loop is busy, and not blocked
            if (episode := task.get_context().get(EPISODE)) != blocker:
                blocker = episode
                self.send(LoopBlocked(blocker, _where(sys._current_frames()[main_thread])))
            if blocker is not None and self.is_cancelled(blocker):
                self.to_interrupt = task
                signal.pthread_kill(main_thread, INTERRUPT)
        if blocker is not None:
            self.send(LoopBlocked(None))

    def _on_signal(self, _number: int, _frame: FrameType | None) -> None:
        task = self.to_interrupt
        self.to_interrupt = None
        if task is not None and task is asyncio.current_task(self.loop):
            raise asyncio.CancelledError


def _where(frame: FrameType) -> str:
    """Empty for an import, which happens once and is no fault of the user's."""
    stack = traceback.extract_stack(frame)
    if any("importlib" in entry.filename for entry in stack):
        return ""
    return "".join(traceback.format_list(stack[-2:])).rstrip()
