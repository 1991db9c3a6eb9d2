"""The run folder: its layout, its lock, and the rules for starting in one that is in use. Needs no torch."""

import contextlib
import errno
import json
import logging
import math
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import yaml

from grpo.config.schema import flag
from grpo.rollout.replay import by_step
from grpo.run.json_lines import read_lines, write_lines
from megatron_bridge.atomic import replace_text
from megatron_bridge.checkpoint.manifest import DamagedCheckpointError, Manifest
from megatron_bridge.errors import UserError

log = logging.getLogger(__name__)

FOLDER_FORMAT = 2  # from 2 on, its rollouts may have masks and pieces
OURS = ("config.yaml", "metrics.jsonl", "rollouts", "checkpoints", "hf")
LOCK_SECONDS = 5  # a killed job's rank 0 may take a moment to go
NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def refuse_another_run(place: Path, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """`then` and `now` are what a run can't change: see TrainingLaunch.identity."""
    for key, value in now.items():
        if key == "model" or then.get(key, value) == value:
            continue
        setting = "model" if key == "fingerprint" else key
        difference = f"not {now[setting]}"
        if then[setting] == now[setting]:
            difference = "which now holds other weights or another config"
        raise UserError(
            f"{place} was started with {flag(setting)} {then[setting]}, {difference}. A run can't change that. "
            "Give a new --output, or the old value to resume. Nothing was written."
        )


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.identity = path / "run.json"
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.status = path / "status"
        self.stop = path / "STOP"
        self.checkpoints = path / "checkpoints"
        self.rollouts = path / "rollouts"
        self.evaluations = path / "eval"
        self.hf = path / "hf"
        self.logs = path / "logs"
        self.error = self.logs / "error.txt"
        self.stall = self.logs / "stall"

    def rollouts_of(self, step: int) -> Path:
        return self.rollouts / f"step_{step:06}.jsonl"

    def evaluation_of(self, step: int) -> Path:
        return self.evaluations / f"step_{step:06}.jsonl"

    def checkpoint_of(self, step: int) -> Path:
        return self.checkpoints / f"step_{step:06}"

    def saved(self) -> dict[int, Path]:
        return by_step(self.checkpoints.glob("step_*"))

    def best_step(self) -> int | None:
        """The checkpoint with the highest held-out reward; the later of two equal ones."""
        evaluated = []
        for step, path in self.saved().items():
            with contextlib.suppress(DamagedCheckpointError):
                if (reward := Manifest.read(path).info["progress"]["eval_reward"]) is not None:
                    evaluated.append((reward, step))
        return max(evaluated)[1] if evaluated else None

    def forget_rollouts(self, up_to: int = -1, after: float = math.inf) -> None:
        for folder in (self.rollouts, self.evaluations):
            for step, file in by_step(folder.glob("step_*")).items():
                if step <= up_to or step > after:
                    file.unlink()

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
            if then["format"] > FOLDER_FORMAT:
                raise UserError(
                    f"{self.path} has format {then['format']}, and this version reads up to {FOLDER_FORMAT}. Upgrade."
                )
            refuse_another_run(self.path, then, identity)
        elif taken := [name for name in OURS if (self.path / name).exists()]:
            raise UserError(
                f"{self.path} is not a run folder, and its {taken[0]} would be overwritten. Give a new --output."
            )

    @contextlib.contextmanager
    def claimed(self, identity: Mapping[str, Any]) -> Iterator[None]:
        """On rank 0. The lock is the kernel's, so it also ends with the process, however that ends."""
        lock = filelock.FileLock(self.path / ".lock", timeout=LOCK_SECONDS, fallback_to_soft=False)
        with contextlib.ExitStack() as closing:
            try:
                self.logs.mkdir(parents=True, exist_ok=True)
                self._acquire(lock)
                closing.callback(lock.release)
                self.check(identity)  # another job may have had the folder in the meantime
                self._prepare(identity)
            except OSError as error:
                message = f"The run folder {self.path} can't be written ({error}). Give another --output."
                raise UserError(message) from error
            yield

    def _acquire(self, lock: filelock.BaseFileLock) -> None:
        try:
            lock.acquire()
        except filelock.Timeout as error:
            raise UserError(
                f"Another job is running in {self.path}. Stop it (touch {self.stop}), or give another --output."
            ) from error
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
            log.warning("%s has no locks, so a second job in it would not be refused.", self.path)

    def _prepare(self, identity: Mapping[str, Any]) -> None:
        replace_text(self.identity, json.dumps({"format": FOLDER_FORMAT, **identity}, indent=1) + "\n")
        for folder in (self.checkpoints, self.rollouts):
            folder.mkdir(exist_ok=True)
        for file in (self.stop, self.status):
            file.unlink(missing_ok=True)
        if self.error.exists():
            self.error.replace(self.logs / "earlier-error.txt")
        shutil.rmtree(self.stall, ignore_errors=True)

    def begin(self, step: int, settings: Mapping[str, Any], changes: Mapping[str, tuple[Any, Any]]) -> None:
        """Record the settings in force after `step`, and drop what was recorded beyond it."""
        replace_text(self.config, yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True))
        file = self.path / "changes.jsonl"
        lines = [{"step": step + 1, "setting": key, "old": old, "new": new} for key, (old, new) in changes.items()]
        if lines or file.exists():
            write_lines(file, read_lines(file, step) + lines)
        self.forget_rollouts(after=step)
        for partial in self.checkpoints.glob(".step_*"):
            shutil.rmtree(partial)
        for partial in [*self.rollouts.glob(".step_*"), *self.evaluations.glob(".step_*")]:
            partial.unlink()

    def end(self, status: str) -> None:
        replace_text(self.status, status + "\n")
        self.stop.unlink(missing_ok=True)
