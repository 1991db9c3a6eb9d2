"""Saved rollouts in place of an engine."""

import re
from pathlib import Path

from grpo.rollout.records import Rollout, read_rollouts
from megatron_bridge.architecture import Architecture
from megatron_bridge.errors import UserError

CHECK_BYTES = 64 << 20  # of files that are checked before the run starts; the rest are when their step comes


class Replay:
    def __init__(self, path: str, model: Architecture, needs_routes: bool) -> None:
        """`path` is a run folder, a folder of one file a step, or one file."""
        self.model, self.needs_routes = model, needs_routes
        self.folder = Path(path, "rollouts") if Path(path, "rollouts").is_dir() else Path(path)
        files = [self.folder] if self.folder.is_file() else sorted(self.folder.glob("*.jsonl"), key=_natural)
        if not files:
            raise UserError(f"--rollouts {path} has no .jsonl file. Give a run's rollouts/ folder, or one file.")
        numbered = {int(m[1]): file for file in files if (m := re.fullmatch(r"step_(\d+)", file.stem))}
        self.files = numbered if numbered and self.folder.is_dir() else dict(enumerate(files, 1))

    def check(self, first: int, last: int) -> None:
        budget = CHECK_BYTES
        for step in range(first, last + 1):
            if step not in self.files:
                raise UserError(
                    f"{self.folder} has no rollouts for step {step}: it has {len(self.files)} files, of steps "
                    f"{min(self.files)} to {max(self.files)}. Add the file, or set --steps to {step - 1}."
                )
            if budget > 0:
                budget -= self.files[step].stat().st_size
                self.rollouts(step)

    def rollouts(self, step: int) -> list[Rollout]:
        rollouts = read_rollouts(self.files[step], self.model)
        if self.needs_routes and any(rollout.routed_experts is None for rollout in rollouts):
            raise UserError(f"{self.files[step]} has rollouts without routed_experts. Leave out --router-replay.")
        return sorted(rollouts, key=lambda rollout: rollout.group)


def _natural(file: Path) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", file.name))]
