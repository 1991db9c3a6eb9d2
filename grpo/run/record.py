"""A run as it goes: how far it is, what is due, and writing down each step."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from grpo.config import Settings
from grpo.rollout.records import Rollout, write_rollouts
from grpo.run.console import Console
from grpo.run.folder import Folder
from grpo.run.health import Health
from grpo.run.metrics import Metrics
from grpo.run.phases import Phases
from grpo.run.profile import Profile
from grpo.run.progress import Progress
from grpo.run.stop import Stop, StoppedError
from megatron_bridge.errors import UserError
from megatron_bridge.flops import peak_flops

log = logging.getLogger(__name__)


class Record:
    def __init__(
        self,
        settings: Settings,
        folder: Folder,
        progress: Progress,
        phases: Phases,
        console: Console,
        stop: Stop,
        save_failed: Callable[[], bool],
    ) -> None:
        self.run, self.eval_every = settings.run, settings.evaluation.eval_every
        self.folder, self.progress, self.phases, self.console, self.stop = folder, progress, phases, console, stop
        self.world, self.save_failed, self.last = phases.world, save_failed, settings.run.steps or 0
        self.metrics = Metrics(folder.path, progress.step, settings) if self.world.rank == 0 else None
        self.health = Health(None if settings.sampling.truncates else settings.run.max_gap)
        self.profile = Profile(folder.path / "profile", self.world.rank, settings.run.profile)
        self.peak_flops = peak_flops(self.world.device)
        self.started = time.monotonic()
        console.start(progress.step, self.last)

    def steps(self) -> Iterator[int]:
        for step in range(self.progress.step + 1, self.last + 1):
            self.started = time.monotonic()
            if any(self.world.gather(self.stop.requested(fresh=True) or self.save_failed())):
                raise StoppedError
            if self.progress.skipped_in_a_row >= self.run.max_skipped_updates:
                break
            yield step
        if self.progress.skipped_in_a_row >= self.run.max_skipped_updates:
            raise UserError(
                f"The gradient was not finite {self.progress.skipped_in_a_row} times in a row. Those updates were "
                f"skipped. Look at {self.folder.rollouts_of(self.progress.step)}, or go back with --resume-from."
            )

    def saves(self, step: int) -> bool:
        return bool(self.run.save_every) and (step % self.run.save_every == 0 or step == self.last)

    @property
    def lacks_evaluation(self) -> bool:
        step = self.progress.step
        return bool(
            self.eval_every and self.progress.eval_reward is None and (step % self.eval_every == 0 or step == self.last)
        )

    def finish_step(
        self, step: int, rollouts: Sequence[Rollout], figures: dict[str, float], position: int, updates: int
    ) -> None:
        if self.metrics and self.run.keep_rollouts:
            write_rollouts(self.folder.rollouts_of(step), rollouts)
            self.folder.forget_rollouts(step - self.run.keep_rollouts)
        skipped, before = int(figures["train/skipped_updates"]), self.progress
        if skipped:
            log.warning("Step %d: the gradient is not finite, so the update was skipped.", step)
        in_a_row = skipped + (before.skipped_in_a_row if updates == before.updates else 0)
        self.progress = Progress(step, updates, position, before.skipped + skipped, in_a_row)
        figures = figures | self.phases.take() | {"train/skipped_updates": self.progress.skipped}
        seconds = figures["time/step"] = time.monotonic() - self.started
        tokens = sum(len(rollout.prompt_ids) + len(rollout.completion_ids) for rollout in rollouts)
        figures["speed/tokens_per_second"] = tokens / seconds
        figures["speed/tokens_per_second_per_device"] = tokens / seconds / self.world.size
        figures["speed/mfu"] = figures["train/flops"] / (figures["time/train"] * self.world.size * self.peak_flops)
        if self.metrics:
            self.metrics.record(step, figures, rollouts)
        self.console.step(step, figures)
        self.health.check(step, figures)

    def add_evaluation(self, rollouts: Sequence[Rollout], figures: dict[str, float]) -> None:
        step = self.progress.step
        self.progress = replace(self.progress, eval_reward=figures["eval/reward"])
        figures = figures | self.phases.take()
        if self.metrics:
            if self.run.keep_rollouts:
                write_rollouts(self.folder.evaluation_of(step), rollouts)
            self.metrics.record(step, figures, again=True)
        self.console.step(step, figures)

    def close(self) -> None:
        self.console.close()
        self.profile.close()
        if self.metrics:
            self.metrics.close()
