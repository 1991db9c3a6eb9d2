"""How a run lives in its process."""

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from grpo.run.folder import RunFolder
from grpo.run.monitor.console import Console
from grpo.run.stop import StopRequest

if TYPE_CHECKING:
    from grpo.run.monitor.phases import PhaseTimer


class Process:
    """This one is a guest in a user's script. The commands have a subclass that takes the process over."""

    goes_on = True  # after the run, and so needs its memory back

    def __init__(self, console: Console) -> None:
        self.console = console
        self.started = time.time()  # from when --time-limit counts

    @contextlib.contextmanager
    def supervising(
        self, folder: RunFolder, timer: "PhaseTimer", stop: StopRequest, stall_timeout: float
    ) -> Iterator[None]:
        """Around a run, from when it has its folder."""
        yield
