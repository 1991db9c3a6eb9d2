"""Time and memory by phase of a step."""

import contextlib
import resource
import time
from collections import defaultdict
from collections.abc import Iterator

import psutil
import torch

from megatron_bridge.world import World

GIB = 2**30
ALWAYS = ("generate", "reward", "train", "swap", "save")  # reported even in a step that has none


class Phases:
    """`with phases("train"): ...` names what the rank is doing, for the metrics, the watchdog and error messages."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.current = ("start", time.monotonic())  # after an error, the phase that it came from
        self.seconds = defaultdict[str, float](float)
        self.highs: dict[str, float] = {}

    @contextlib.contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        self.current = name, (started := time.monotonic())
        if self.world.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        yield
        self.world.synchronize()
        self.seconds[name] += time.monotonic() - started
        host, peak = psutil.Process().memory_info().rss / GIB, self._device_peak() / GIB
        self.add({"memory/host_gib": host, f"memory/host_{name}_gib": host, "memory/device_peak_gib": peak})
        if self.world.device.type == "cuda":
            self.add({f"memory/device_peak_{name}_gib": peak})
        self.current = f"after {name}", time.monotonic()

    def _device_peak(self) -> int:
        if self.world.device.type != "cuda":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        # torch's own count includes a sleeping engine, so ask the driver, and add what torch has given back since.
        free, total = torch.cuda.mem_get_info()
        return total - free + torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()

    def move(self, seconds: float, source: str, target: str) -> None:
        """Book a part of one phase's time to another."""
        self.seconds[source] -= seconds
        self.seconds[target] += seconds

    def add(self, figures: dict[str, float]) -> None:
        """Figures of which the step's highest, on any rank, is reported."""
        self.highs |= {name: max(value, self.highs.get(name, value)) for name, value in figures.items()}

    def take(self) -> dict[str, float]:
        """The figures since the last call. Collective."""
        for of_rank in self.world.gather(self.highs):
            self.add(of_rank)
        figures = {f"time/{name}": self.seconds[name] for name in dict.fromkeys([*ALWAYS, *self.seconds])}
        figures |= self.highs
        self.seconds, self.highs = defaultdict(float), {}
        return figures
