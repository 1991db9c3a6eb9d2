"""A rank's end of a worker process. A process can be cut off whatever the reward is doing, and can crash alone."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from typing import Any

import psutil

from grpo.rewards.functions import RewardSignature
from grpo.rewards.setup import RewardSetup
from megatron_bridge.errors import UserError

START_TIMEOUT = 600  # seconds; a reward file may load a model


class WorkerDiedError(Exception):
    pass


class WorkerProcess:
    def __init__(self, setup: RewardSetup, specs: list[str], is_async: bool) -> None:
        self.pipe, worker_end = Pipe()
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", "from grpo.rewards.serve import serve; serve()", str(worker_end.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[worker_end.fileno()],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C is for the ranks, which still need their rewards while they stop
        )
        worker_end.close()
        self.sender = ThreadPoolExecutor(1, "reward-sender")  # a worker that hangs would block a send too
        self.send((setup, specs, is_async))

    def wait_until_loaded(self) -> dict[str, RewardSignature]:
        deadline = time.monotonic() + START_TIMEOUT
        try:
            while (reply := self.receive(0.1)) is None:
                if time.monotonic() > deadline:
                    raise UserError(f"The rewards have not loaded in {START_TIMEOUT} s. See what their files wait for.")
        except WorkerDiedError as error:
            raise UserError(f"Loading the rewards ended their process, with status {self.end()}. Mend it.") from error
        if isinstance(reply, str):
            raise UserError(reply)
        return dict(reply)

    def send(self, message: object) -> None:
        self.sender.submit(self.pipe.send, message)

    def receive(self, seconds: float) -> Any:
        """None if nothing comes in that time."""
        try:
            if self.pipe.poll(seconds):
                return self.pipe.recv()
            # A process that it forked may keep the pipe open. It is not reaped here, so its id stays its own.
            has_ended = os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except (EOFError, OSError) as error:
            raise WorkerDiedError from error
        if has_ended and not self.pipe.poll():
            raise WorkerDiedError
        return None

    def end(self) -> int:
        """With all that it started. Returns its exit status."""
        if self.process.returncode is None:
            descendants = psutil.Process(self.process.pid).children(recursive=True)  # some may have left its group
            os.killpg(self.process.pid, signal.SIGKILL)
            for descendant in descendants:
                with contextlib.suppress(psutil.Error):
                    descendant.kill()
            self.process.wait()
            self.sender.shutdown(cancel_futures=True)
            self.pipe.close()
        return self.process.wait()
