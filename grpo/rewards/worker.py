"""A process that scores completions, and the handle with which a rank drives it. A process can be cut off, whatever
the reward is doing, and a crash in it does not take the rank along."""

import os
import subprocess
import sys
import threading
import time
import traceback
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from grpo.rewards.builtin import math_reward
from grpo.rewards.functions import Outcome, RewardFunction, RewardRequest
from grpo.rewards.setup import RewardSetup
from megatron_bridge.errors import UserError

START_TIMEOUT = 600  # seconds; a reward file may load a model


class RewardWorker:
    def __init__(self, setup: RewardSetup) -> None:
        self.setup = setup
        self.start()

    def start(self) -> None:
        self.pipe, worker_end = Pipe()
        self.process = subprocess.Popen(
            [sys.executable, "-c", "from grpo.rewards.worker import serve; serve()", str(worker_end.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[worker_end.fileno()],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for the ranks, which still need their rewards while they stop
        )
        worker_end.close()
        self.pipe.send(self.setup)
        self.ready = False

    def wait_until_ready(self) -> None:
        if not self.ready:
            try:
                problem = self.pipe.recv() if self.pipe.poll(START_TIMEOUT) else "Loading the rewards does not end."
            except (EOFError, OSError):
                problem = f"Loading the rewards ended their process, with status {self.process.wait()}."
            if problem:
                raise UserError(problem)
            self.ready = True

    def score(self, reward: int, request: RewardRequest, timeout: float) -> list[Outcome] | str:
        """An outcome for each completion, or what went wrong with the whole call."""
        self.wait_until_ready()
        try:
            self.pipe.send((reward, request))
            if self.pipe.poll(timeout):
                result: list[Outcome] | str = self.pipe.recv()
                return result
            problem = f"It took more than {timeout:g} s (--reward-timeout), and was cut off."
        except (EOFError, OSError):
            problem = f"Its process died, with status {self.process.wait()}."
        self.close()
        self.start()
        return problem

    def close(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, 9)  # with whatever it started
        self.process.wait()
        self.pipe.close()


def _users_traceback(error: BaseException) -> str:
    """Without our own frames, which come first."""
    report = traceback.TracebackException.from_exception(error)
    ours = os.path.dirname(__file__)
    report.stack[:] = [f for f in report.stack if not f.filename.startswith((ours, "<frozen"))]
    return "".join(report.format()).rstrip()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, 9)


def serve() -> None:
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    pipe = Connection(int(sys.argv[1]))
    setup: RewardSetup = pipe.recv()
    specs = setup.settings.reward
    try:
        rewards = [RewardFunction(spec, setup) for spec in specs]
        for reward in rewards:
            for data, names in setup.missing_columns.items():
                reward.check(data, names)
        if "math" in specs:
            math_reward(["1"], ["1"])  # its imports take a second, which should not count against the first call
    except Exception as error:
        pipe.send(
            str(error) if isinstance(error, UserError) else f"A reward file fails to load:\n{_users_traceback(error)}"
        )
        return
    result: Any = None
    try:
        while True:
            pipe.send(result)
            index, request = pipe.recv()
            try:
                result = rewards[index](request)
            except Exception as error:
                result = _users_traceback(error)
    except (EOFError, OSError):
        return  # the rank has ended
