"""Signs that a run is going wrong."""

import itertools
import logging
import math
from collections import defaultdict, deque
from collections.abc import Mapping
from statistics import fmean, median

log = logging.getLogger(__name__)

WINDOW = 10  # steps that are averaged, and that pass before a warning is repeated
WARM_UP = 30  # steps of a process in which its caches and allocators still fill
GROWTH = 0.03  # of host memory, over four windows


class Health:
    def __init__(self, max_gap: float | None) -> None:
        self.max_gap = max_gap
        self.recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=4 * WINDOW))
        self.highest: dict[str, float] = {}
        self.steps_seen = 0
        self.warned: dict[str, int] = {}

    def check(self, step: int, figures: Mapping[str, float]) -> None:
        gap = figures.get("train/token_mult_prob_error", 1.0)
        if self.max_gap and gap > self.max_gap:
            self._warn(
                step,
                "gap",
                f"The trainer and the engine disagree: the gap is {gap:.3f}, above --max-gap {self.max_gap}.",
            )
        for name, floor in (("train/reward", 0.5), ("train/entropy", 0.1)):
            values = self._remember(name, figures)[-WINDOW:]
            if len(values) == WINDOW:
                now = fmean(values)
                highest = self.highest[name] = max(now, self.highest.get(name, now))
                # Below 0.1, a mean reward halves by chance.
                if abs(highest) >= 0.1 and highest - now > (1 - floor) * abs(highest):
                    text = f"{name} has collapsed from {highest:.3f} to {now:.3f} (means of {WINDOW} steps)."
                    self._warn(step, name, f"{text} --resume-from can roll the run back.")
        self.steps_seen += 1
        values = self._remember("memory/host_gib", figures) if self.steps_seen > WARM_UP else []
        levels = [median(window) for window in itertools.batched(values, WINDOW)]
        if len(values) == 4 * WINDOW and all(b > a * (1 + GROWTH / 3) for a, b in itertools.pairwise(levels)):
            text = f"Host memory is growing steadily, from {levels[0]:.2f} to {levels[-1]:.2f} GiB."
            self._warn(step, "memory", f"{text} --profile STEP shows which allocation sites grow.")

    def _remember(self, name: str, figures: Mapping[str, float]) -> list[float]:
        if math.isfinite(figures.get(name, math.nan)):
            self.recent[name].append(figures[name])
        return list(self.recent[name])

    def _warn(self, step: int, kind: str, text: str) -> None:
        if step >= self.warned.get(kind, -WINDOW) + WINDOW:
            self.warned[kind] = step
            log.warning("Step %d: %s", step, text)
