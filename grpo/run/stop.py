"""Stopping on request. Signals and the time limit create the stop file, which ranks on every node can see."""

import contextlib
import os
import re
import signal
import time
import uuid
from pathlib import Path
from types import FrameType

import psutil

from megatron_bridge.errors import UserError


class StoppedError(Exception):
    """Raised on all ranks at the same point."""


class Stop:
    def __init__(self, file: Path, limit_seconds: float | None) -> None:
        self.file, self.reason, self.looked = file, "", 0.0
        self.deadline = psutil.Process().create_time() + limit_seconds if limit_seconds else float("inf")
        self.interrupted = 0.0
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            # One Ctrl-C can arrive twice, from the terminal and from torchrun. A later one means now.
            self.interrupted = self.interrupted or time.monotonic()
            if time.monotonic() > self.interrupted + 1:
                os._exit(130)
        self._request(signal.Signals(number).name)

    def _request(self, reason: str) -> None:
        self.reason = self.reason or reason
        with contextlib.suppress(OSError):
            if not self.file.exists():  # it appears whole, or another rank could take it for a user's empty one
                draft = self.file.with_name(f".{self.file.name}.{uuid.uuid4().hex}")
                draft.touch()
                with contextlib.suppress(OSError):  # on a full disk, an empty one still stops the others
                    draft.write_text(reason)
                draft.replace(self.file)

    def requested(self, fresh: bool = False) -> bool:
        """As far as this rank knows. Unless `fresh`, it looks at the file system at most once a second."""
        if not self.reason and (fresh or time.monotonic() > self.looked + 1):
            self.looked = time.monotonic()
            if time.time() > self.deadline:
                self._request("the time limit")
            with contextlib.suppress(OSError):
                self.reason = self.reason or self.file.read_text(errors="replace").strip() or "the stop file"
        return bool(self.reason)


def seconds_of(text: str) -> float:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", text):
        return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
    if match := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        return int(match[1]) * 3600 + int(match[2]) * 60 + int(match[3])
    raise UserError(f"--time-limit {text} is not a duration. Write it as 90s, 30m, 4h, 2d or 3:55:00.")
