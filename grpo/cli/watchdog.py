"""Ends the job when a phase stalls or another rank fails. It uses files: a stalled job's groups are of no use."""

import faulthandler
import json
import os
import socket
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any, cast

import torch.distributed as dist

from grpo.cli.output import Output
from grpo.run.monitor.phases import PhaseTimer
from megatron_bridge.atomic import replace_text

ANSWER_SECONDS = 5  # that ranks get to report, once one has seen a stall
START_FACTOR = 3  # loading a model takes longer than any phase of a step


class Watchdog:
    def __init__(self, timer: PhaseTimer, output: Output, folder: Path, timeout: float) -> None:
        self.timer = timer
        self.output = output
        self.folder = folder
        self.timeout = timeout
        self.rank = timer.world.rank
        self.size = timer.world.size
        self.done = threading.Event()
        self.thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self.thread.start()

    def close(self) -> None:
        self.done.set()
        self.thread.join()
        faulthandler.cancel_dump_traceback_later()

    def _watch(self) -> None:
        while not self.done.wait(1):
            # This thread needs the interpreter lock. Should a library never give it up, faulthandler still can act.
            faulthandler.dump_traceback_later(max(self.timeout, 60) * START_FACTOR, exit=True, file=self.output.err)
            name, since = self.timer.current
            if self.output.error_file and self.output.error_file.exists():
                os._exit(1)
            limit = max(self.timeout * START_FACTOR, 1800) if name == "start" else self.timeout
            if time.monotonic() - since > limit or self.folder.exists():
                self._report(name, time.monotonic() - since)

    def _report(self, phase: str, seconds: float) -> None:
        stack = "".join(traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0]))
        report = {"host": socket.gethostname(), "phase": phase, "seconds": seconds, "stack": stack, "calls": _calls()}
        try:
            self.folder.mkdir(exist_ok=True)
            replace_text(self.folder / f"rank_{self.rank}.json", json.dumps(report, indent=1))
            time.sleep(ANSWER_SECONDS)
            reports = {int(f.stem[5:]): json.loads(f.read_text()) for f in self.folder.glob("rank_*.json")}
        except OSError:
            reports = {self.rank: report}
        text = f"{describe_stall(reports, self.size)}\nEvery rank's stack is in {self.folder}."
        if self.output.first_to_fail(text):
            print(f"error: {text}", file=self.output.err, flush=True)
        os._exit(1)


def _calls() -> dict[str, int]:
    """How many collectives this rank has entered, in each of its groups."""
    groups = dist.distributed_c10d._world.pg_group_ranks
    return {
        f"{group.group_name} {list(ranks)}": cast(Any, group)._get_sequence_number_for_group()
        for group, ranks in list(groups.items())
        if isinstance(group, dist.ProcessGroup)  # the others are those that this rank is not in
    }


def describe_stall(reports: dict[int, dict[str, Any]], size: int) -> str:
    """A rank is late if it does not answer, or if it has not entered a collective that a peer is waiting in."""
    fewest: dict[str, int] = {}
    for report in reports.values():
        fewest |= {group: min(calls, fewest.get(group, calls)) for group, calls in report["calls"].items()}
    waiting = {
        rank for rank, report in reports.items() if any(n > fewest[group] for group, n in report["calls"].items())
    }
    silent = [rank for rank in range(size) if rank not in reports]
    late = silent or sorted(reports.keys() - waiting) or sorted(reports)
    longest = max(reports.values(), key=lambda report: report["seconds"])
    lines = [
        f"The run has stalled for {longest['seconds']:.0f} s in the phase '{longest['phase']}'. "
        f"Late ranks: {', '.join(map(str, late))}. If the phase is just slow, raise --stall-timeout."
    ]
    for rank in late[:4]:
        if found := reports.get(rank):
            lines.append(f"Rank {rank} on {found['host']}, in '{found['phase']}':\n{found['stack'].rstrip()}")
        else:
            lines.append(f"Rank {rank} does not answer.")
    return "\n".join(lines)
