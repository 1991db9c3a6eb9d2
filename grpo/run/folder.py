"""The run folder: its layout, its lock, and the rules for starting in one that is in use. Needs no torch."""

import errno
import fcntl
import json
import logging
import math
import re
import shutil
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from grpo.flags import flag
from grpo.run.metrics import read_lines, replace_text, write_lines
from megatron_bridge.errors import UserError

log = logging.getLogger(__name__)

FORMAT = 1
OURS = ("config.yaml", "metrics.jsonl", "rollouts", "checkpoints", "hf")


def by_step(paths: Iterable[Path]) -> dict[int, Path]:
    return dict(sorted((int(m[1]), path) for path in paths if (m := re.fullmatch(r"step_(\d+)(\.jsonl)?", path.name))))


def refuse_another(place: Path, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """`then` and `now` are what a run can't change: see Launch.identity."""
    for key, value in now.items():
        if key != "model" and then.get(key, value) != value:
            key = "model" if key == "fingerprint" else key
            asked = "which now holds other weights or another config" if then[key] == now[key] else f"not {now[key]}"
            raise UserError(
                f"{place} was started with {flag(key)} {then[key]}, {asked}. A run can't change that. "
                "Give a new --output, or the old value to resume. Nothing was written."
            )


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.identity, self.config, self.status = path / "run.json", path / "config.yaml", path / "status"
        self.checkpoints, self.rollouts, self.logs = path / "checkpoints", path / "rollouts", path / "logs"
        self.evaluations, self.hf = path / "eval", path / "hf"
        self.stop, self.error, self.stall = path / "STOP", self.logs / "error.txt", self.logs / "stall"

    def rollouts_of(self, step: int) -> Path:
        return self.rollouts / f"step_{step:06}.jsonl"

    def evaluation_of(self, step: int) -> Path:
        self.evaluations.mkdir(exist_ok=True)
        return self.evaluations / f"step_{step:06}.jsonl"

    def forget_rollouts(self, up_to: int = -1, after: float = math.inf) -> None:
        for folder in (self.rollouts, self.evaluations):
            for step, file in by_step(folder.glob("step_*")).items():
                if step <= up_to or step > after:
                    file.unlink()

    def checkpoint_of(self, step: int) -> Path:
        return self.checkpoints / f"step_{step:06}"

    def saved(self) -> dict[int, Path]:
        return by_step(self.checkpoints.glob("step_*"))

    def check(self, identity: Mapping[str, Any]) -> None:
        """Refuse a folder that this run must not write in."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"--output {self.path} is a file. Give a folder.")
        if self.identity.exists():
            try:
                then = json.loads(self.identity.read_bytes())
            except (OSError, ValueError) as error:
                raise UserError(
                    f"{self.identity} can't be read ({error}). Restore it, or give a new --output."
                ) from error
            if then["format"] > FORMAT:
                raise UserError(
                    f"{self.path} has format {then['format']}, and this version reads up to {FORMAT}. Upgrade."
                )
            refuse_another(self.path, then, identity)
        elif taken := [name for name in OURS if (self.path / name).exists()]:
            raise UserError(
                f"{self.path} is not a run folder, and its {taken[0]} would be overwritten. Give a new --output."
            )

    def claim(self, identity: Mapping[str, Any]) -> None:
        """On rank 0. The lock is the kernel's, so it ends with the process, however that ends."""
        try:
            self.logs.mkdir(parents=True, exist_ok=True)
            self.lock = (self.path / ".lock").open("a")
            self._take_lock()
            self.check(identity)  # another job may have had the folder in the meantime
            replace_text(self.identity, json.dumps({"format": FORMAT, **identity}, indent=1) + "\n")
            for folder in (self.checkpoints, self.rollouts):
                folder.mkdir(exist_ok=True)
            for file in (self.stop, self.status):
                file.unlink(missing_ok=True)
            if self.error.exists():
                self.error.replace(self.logs / "earlier-error.txt")
            shutil.rmtree(self.stall, ignore_errors=True)
        except OSError as error:
            raise UserError(f"The run folder {self.path} can't be written ({error}). Give another --output.") from error

    def _take_lock(self) -> None:
        for _ in range(10):  # a killed job's rank 0 may take a moment to go
            try:
                return fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.5)
            except OSError as error:
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                    raise
                return log.warning("%s has no locks, so a second job in it would not be refused.", self.path)
        raise UserError(
            f"Another job is running in {self.path}. Stop it (touch {self.stop}), or give another --output."
        )

    def begin(self, step: int, settings: Mapping[str, Any], changes: Mapping[str, tuple[Any, Any]]) -> None:
        """Record the settings in force after `step`, and drop what was recorded beyond it."""
        replace_text(self.config, yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True))
        file = self.path / "changes.jsonl"
        new = [{"step": step + 1, "setting": key, "old": old, "new": new} for key, (old, new) in changes.items()]
        if new or file.exists():
            write_lines(file, read_lines(file, step) + new)
        self.forget_rollouts(after=step)
        for partial in [*self.checkpoints.glob(".step_*"), *self.rollouts.glob(".step_*")]:
            shutil.rmtree(partial) if partial.is_dir() else partial.unlink()
