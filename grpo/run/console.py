"""What a person sees: a line a step above a progress bar, notes, warnings and a summary. Only rank 0 speaks."""

import logging
import time
from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from statistics import fmean
from typing import TextIO

import rich.console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

COLUMNS = (
    ("reward", "train/reward", "6.3f"),
    ("entropy", "train/entropy", "5.2f"),
    ("grad", "train/grad_norm", "7.3f"),
    ("gap", "train/token_mult_prob_error", ".4f"),
    ("length", "train/completion_length", "5.1f"),
)


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class Console(logging.Handler):
    """Also shows what the product logs."""

    def __init__(self, stream: TextIO, speaks: bool) -> None:
        super().__init__()
        self.rich = rich.console.Console(
            file=stream, quiet=not speaks, soft_wrap=True, highlight=False, markup=False, emoji=False
        )
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
        self.bar = Progress(*columns, console=self.rich, transient=True, redirect_stdout=False, redirect_stderr=False)
        self.recent: deque[float] = deque(maxlen=20)  # seconds that each of the latest steps took
        self.last = time.monotonic()
        for name in ("grpo", "megatron_bridge"):
            logger = logging.getLogger(name)
            logger.setLevel(logging.INFO)
            logger.handlers, logger.propagate = [self, logging.StreamHandler()], False

    def emit(self, record: logging.LogRecord) -> None:
        warns = record.levelno >= logging.WARNING
        self.rich.print("warning: " * warns + record.getMessage(), style="yellow" if warns else None)

    def start(self, done: int, total: int) -> None:
        self.total, self.last = total, time.monotonic()
        self.task = self.bar.add_task("", completed=done, total=total)
        if self.rich.is_terminal and not self.rich.quiet:
            self.bar.start()

    def advance(self, done: int) -> str:
        """Move the bar. Returns the time left, in words, where there is no terminal to show a bar."""
        self.recent.append(time.monotonic() - self.last)
        self.last = time.monotonic()
        left = f"{duration(fmean(self.recent) * (self.total - done))} left"
        self.bar.update(self.task, completed=done, description=left)
        return "" if self.rich.is_terminal else f"  {left}"

    def step(self, step: int, figures: Mapping[str, float]) -> None:
        name = f"step {step:{len(str(self.total))}}/{self.total}"
        if "time/step" in figures:
            values = "  ".join(f"{label} {figures[key]:{spec}}" for label, key, spec in COLUMNS if key in figures)
            self.rich.print(f"{name}  {values}  {figures['time/step']:.1f} s{self.advance(step)}")
        if "eval/reward" in figures:
            self.rich.print(f"{name}  held-out reward {figures['eval/reward']:.3f}", style="bold")
            self.last = self.last if self.recent else time.monotonic()  # the first evaluation is no step's

    def close(self) -> None:
        if self.bar.live.is_started:
            self.bar.stop()
