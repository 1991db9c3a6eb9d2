"""Signs that a run is going wrong."""

import itertools
import logging
import math
from collections import defaultdict, deque
from collections.abc import Mapping
from statistics import fmean, median
from typing import Any

log = logging.getLogger(__name__)

WINDOW = 10  # steps that are averaged, and that pass before a warning is repeated
WARM_UP = 30  # steps in which caches and allocators still fill
GROWTH = 0.03  # of host memory, over four windows


class Health:
    def __init__(self, max_mismatch: float, explores: bool = True) -> None:
        self.explores = explores  # in supervised training, entropy is meant to fall
        self.max_mismatch = max_mismatch
        self.recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=4 * WINDOW))
        self.highest: dict[str, float] = {}
        self.steps_seen = 0
        self.warned: dict[str, int] = {}
        self.is_silent = False

    def remember(self, lines: list[dict[str, Any]], comparable_since: int) -> None:
        """The metrics of earlier starts, which were warned of then."""
        self.is_silent = True
        for line in lines:
            metrics = {name: value for name, value in line.items() if isinstance(value, int | float)}
            if line["step"] < comparable_since:
                metrics.pop("train/reward", None)
            self.check(line["step"], metrics)
        self.is_silent = False

    def check(self, step: int, metrics: Mapping[str, float]) -> None:
        mismatch = metrics.get("train/token_mult_prob_error", 1.0)
        if mismatch > self.max_mismatch:
            text = f"the log-prob mismatch is {mismatch:.3f}, above --max-gap {self.max_mismatch}"
            self._warn(step, "mismatch", f"The trainer and the engine disagree: {text}.")
        self._check_collapse(step, "train/reward", metrics, remaining_share=0.5)
        if self.explores:
            self._check_collapse(step, "train/entropy", metrics, remaining_share=0.1)
        self.steps_seen += 1
        if self.steps_seen > WARM_UP:
            self._check_host_memory(step, metrics)

    def _check_collapse(self, step: int, name: str, metrics: Mapping[str, float], remaining_share: float) -> None:
        values = self._remember(name, metrics)[-WINDOW:]
        if len(values) < WINDOW:
            return
        latest = fmean(values)
        highest = max(latest, self.highest.get(name, latest))
        self.highest[name] = highest
        # Below 0.1, a mean reward halves by chance.
        if abs(highest) >= 0.1 and highest - latest > (1 - remaining_share) * abs(highest):
            text = f"{name} has collapsed from {highest:.3f} to {latest:.3f} (means of {WINDOW} steps)."
            self._warn(step, name, f"{text} --resume-from can roll the run back.")

    def _check_host_memory(self, step: int, metrics: Mapping[str, float]) -> None:
        values = self._remember("memory/host_gib", metrics)
        if len(values) < 4 * WINDOW:
            return
        levels = [median(window) for window in itertools.batched(values, WINDOW)]
        if all(later > earlier * (1 + GROWTH / 3) for earlier, later in itertools.pairwise(levels)):
            text = f"Host memory is growing steadily, from {levels[0]:.2f} to {levels[-1]:.2f} GiB."
            self._warn(step, "memory", f"{text} --profile STEP shows which allocation sites grow.")

    def _remember(self, name: str, metrics: Mapping[str, float]) -> list[float]:
        if math.isfinite(metrics.get(name, math.nan)):
            self.recent[name].append(metrics[name])
        return list(self.recent[name])

    def _warn(self, step: int, kind: str, text: str) -> None:
        if not self.is_silent and step >= self.warned.get(kind, -WINDOW) + WINDOW:
            self.warned[kind] = step
            log.warning("Step %d: %s", step, text)
