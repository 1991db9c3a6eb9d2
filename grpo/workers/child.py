"""What every worker process does as it starts, and how it reports users' errors."""

import inspect
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

from grpo.config.secrets import without_secrets

OUR_FRAMES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *(os.path.join(os.path.dirname(inspect.__file__), name) for name in ("importlib", "asyncio", "concurrent")),
    "<frozen",
)
LONGEST_ERROR = 4000  # characters of an exception's text, or of its traceback


def connect_to_rank(before_ending: Sequence[Callable[[], None]] = ()) -> Connection:
    """The process will end with its rank, and so will all that it has started. `before_ending` may still grow."""
    threading.Thread(target=_end_with, args=(os.getppid(), before_ending), daemon=True).start()
    descriptor = int(sys.argv.pop(1))
    os.set_inheritable(descriptor, False)
    sys.path.append(os.getcwd())  # last, so that a file there hides no library
    return Connection(descriptor)


def users_traceback(error: BaseException) -> str:
    """Returns it without our own frames, without secrets, and of a bounded length."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(OUR_FRAMES)]
    # Each part is cut first, so that a long message does not push out the exception's name.
    parts = [error_excerpt(part, LONGEST_ERROR // 3) for part in report.format()]
    return shortened("".join(parts).rstrip(), LONGEST_ERROR)


def error_excerpt(text: str, most_characters: int) -> str:
    """Returns it shortened, and without secrets. Only the ends of a huge text are searched, since no more is kept."""
    end = 10 * most_characters
    if len(text) <= 2 * end:
        return shortened(without_secrets(text), most_characters)
    return shortened(without_secrets(text[:end]) + text[end:-end] + without_secrets(text[-end:]), most_characters)


def shortened(text: str, most_characters: int) -> str:
    """A longer text keeps its beginning and its end, and says how long it was."""
    if len(text) <= most_characters:
        return text
    note = f" [... cut from {len(text):,} characters ...] "
    kept = max(most_characters - len(note), 0)
    return text[: kept // 2] + note + text[len(text) - (kept - kept // 2) :]


def _end_with(parent: int, before_ending: Sequence[Callable[[], None]]) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    try:
        for callback in before_ending:
            callback()
    finally:
        os.killpg(0, signal.SIGKILL)
