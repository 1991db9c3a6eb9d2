"""--profile: a torch trace of one step, and the allocation sites that grew from then to the end of the run."""

import contextlib
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

import torch


class Profile:
    def __init__(self, folder: Path, rank: int, step: int) -> None:
        self.folder = folder
        self.rank = rank
        self.step = step

    @contextlib.contextmanager
    def of(self, step: int) -> Iterator[None]:
        if step != self.step:
            yield
            return
        with torch.profiler.profile(profile_memory=True) as profiler:
            yield
        self.folder.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(self.folder / f"trace_rank_{self.rank}.json.gz"))
        tracemalloc.start(4)

    def close(self) -> None:
        if self.step and tracemalloc.is_tracing():
            sites = tracemalloc.take_snapshot().statistics("traceback")[:25]
            tracemalloc.stop()
            lines = [f"Python's allocations that were made after step {self.step} and are still held, largest first."]
            for site in sites:
                lines += ["", f"{site.size / 1024:.0f} KiB in {site.count} blocks", *site.traceback.format()]
            (self.folder / f"growth_rank_{self.rank}.txt").write_text("\n".join(lines) + "\n")
