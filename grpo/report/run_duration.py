"""How long a run has taken, over all its starts."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from grpo.report.curves import Curve
from grpo.report.lenient_reading import ProblemList, is_integer, number_or_none, parsed_lines
from grpo.report.step_ranges import StepRange, named_steps, ranges_of
from grpo.run.folder import RunFolder


class TimedStart(NamedTuple):
    began: datetime | None  # in UTC
    seconds: float
    resumed_after: int  # a step; 0 for a new run
    last_step: int

    @property
    def steps(self) -> str:
        if self.last_step <= self.resumed_after:
            return "none"
        return str(StepRange(self.resumed_after + 1, self.last_step))


class RunDuration(NamedTuple):
    seconds: float
    outside_steps: float  # of those seconds: start-up, export, and steps that were cut short or done again
    starts: list[TimedStart]
    left_out: str  # a sentence on what the seconds lack; empty if they are complete


def read_duration(folder: RunFolder, logged_seconds: Curve | None, problems: ProblemList) -> RunDuration | None:
    """Adds up the recorded starts, and the logged time of each step that none of them covers."""
    starts = _read_starts(folder, problems)
    steps, seconds = logged_seconds or Curve(np.array([], np.int64), np.array([]))
    if not starts and not len(steps):
        return None

    is_covered = np.zeros(len(steps), bool)
    for start in starts:
        is_covered |= (steps > start.resumed_after) & (steps <= start.last_step)
        if start.resumed_after == 0:
            is_covered |= steps == 0  # the evaluation before the first step
    total = sum(start.seconds for start in starts) + float(seconds[~is_covered].sum())

    left_out = []
    earliest = min([start.resumed_after for start in starts] + (steps - 1).tolist())
    if earliest > 0:
        left_out.append(f"It leaves out {named_steps([StepRange(1, earliest)])}, of which this folder has no times.")
    if uncovered := ranges_of(steps[~is_covered].tolist()):
        left_out.append(
            f"It leaves out start-up, export and lost work for {named_steps(uncovered)}, whose start was not timed."
        )
    return RunDuration(total, max(total - float(seconds.sum()), 0), starts, " ".join(left_out))


def _read_starts(folder: RunFolder, problems: ProblemList) -> list[TimedStart]:
    file = folder.starts
    if not file.exists():
        return []
    starts = []
    for line in parsed_lines(file, "resumed_after", problems):
        seconds = number_or_none(line.values.get("seconds"))
        last_step: Any = line.values.get("last_step")
        if seconds is None or seconds < 0 or not is_integer(last_step):
            problems.add(file, "has a start without its seconds or its last step. The others are used.")
            continue
        starts.append(TimedStart(_in_utc(line.values.get("began")), seconds, line.values["resumed_after"], last_step))
    return starts


def _in_utc(text: Any) -> datetime | None:
    try:
        return datetime.fromisoformat(text).astimezone(UTC)
    except (TypeError, ValueError, OverflowError):
        return None


def spelled_duration(seconds: float) -> str:
    """Gives the two largest units, as in "3 min 59 s" or "26 h 5 min", since 3:59 could be either."""
    minutes, rest = divmod(round(seconds), 60)
    if minutes == 0:
        return f"{rest} s"
    if minutes < 60:
        return f"{minutes} min {rest} s"
    return f"{minutes // 60:,} h {minutes % 60} min"
