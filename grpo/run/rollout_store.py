"""Writing each step's rollouts to the run folder, while the step trains."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from grpo.rollout.joined_file import write_joined
from grpo.rollout.records import to_line, to_record
from grpo.run.folder import RunFolder
from grpo.types import Advantages, Rollout
from megatron_bridge.parallel.world import World


class RolloutStore:
    """All ranks call each method."""

    def __init__(self, folder: RunFolder, keep_steps: int, world: World) -> None:
        self.folder = folder
        self.keep_steps = keep_steps
        self.world = world.for_thread("rollouts")
        self.thread = ThreadPoolExecutor(1, "rollouts")
        self.pending: Future[None] = self.thread.submit(lambda: None)

    def write_in_background(self, step: int, rollouts: list[Rollout], advantages: Advantages) -> None:
        """Waits first for the write before, so that a slow disk can't make rollouts pile up in memory."""
        if self.keep_steps:
            self.wait()
            self.pending = self.thread.submit(self._write_step, step, rollouts, advantages)

    def write_evaluation(self, step: int, rollouts: list[Rollout]) -> None:
        if self.keep_steps:
            self.wait()
            self.pending = self.thread.submit(self._write, self.folder.evaluation_of(step), rollouts, {})

    def wait(self) -> None:
        """Until all that was handed over is on disk. Raises if it could not be written."""
        self.pending.result()

    def close(self) -> None:
        self.thread.shutdown()

    def _write_step(self, step: int, rollouts: list[Rollout], advantages: Advantages) -> None:
        self._write(self.folder.rollouts_of(step), rollouts, advantages)
        if self.world.rank == 0:
            self.folder.forget_rollouts(up_to=step - self.keep_steps)

    def _write(self, file: Path, rollouts: list[Rollout], advantages: Advantages) -> None:
        lines = {}
        for rollout in rollouts:
            lines[rollout.key] = to_line(to_record(rollout, advantages.get((rollout.group, rollout.sample))))
        write_joined(file, lines, self.world)
