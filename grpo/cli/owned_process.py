"""A process that exists for one command."""

import contextlib
import logging
import math
import os
import signal
import time
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING

import psutil

from grpo.cli.output import Output
from grpo.run.folder import RunFolder
from grpo.run.monitor.console import Console
from grpo.run.process import Process
from grpo.run.stop import StopRequest

if TYPE_CHECKING:
    from grpo.run.monitor.phases import PhaseTimer

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class OwnedProcess(Process):
    """The libraries' output goes to a log file, signals stop the run, and a watchdog ends a job that has stalled."""

    goes_on = False

    def __init__(self) -> None:
        self.output = Output()
        super().__init__(Console(self.output.out, copies_to_stderr=True))
        self.started = psutil.Process().create_time()

    @contextlib.contextmanager
    def supervising(
        self, folder: RunFolder, timer: "PhaseTimer", stop: StopRequest, stall_timeout: float
    ) -> Iterator[None]:
        from grpo.cli.watchdog import Watchdog

        self.output.log_to(folder.logs / f"rank_{timer.world.rank}.log")
        self.output.error_file = folder.error
        _stop_on_signals(stop)
        with contextlib.closing(Watchdog(timer, self.output, folder.stall, stall_timeout)):
            yield


def _stop_on_signals(stop: StopRequest) -> None:
    first_interrupt = math.inf

    def on_signal(number: int, _frame: FrameType | None) -> None:
        nonlocal first_interrupt
        if number == signal.SIGINT:
            # One Ctrl-C can arrive twice, from the terminal and from torchrun. A later one means now.
            first_interrupt = min(first_interrupt, time.monotonic())
            if time.monotonic() > first_interrupt + 1:
                os._exit(130)
        stop.request(signal.Signals(number).name)

    for number in STOP_SIGNALS:
        signal.signal(number, on_signal)
