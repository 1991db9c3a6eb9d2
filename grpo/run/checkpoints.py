"""A run's checkpoints: which to resume from, and which to keep."""

import logging
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from grpo.config import Run
from grpo.run.folder import Folder, refuse_another
from grpo.run.progress import Progress, best_step
from megatron_bridge.checkpoint.format import DamagedCheckpointError, Manifest
from megatron_bridge.checkpoint.load import Reader
from megatron_bridge.checkpoint.save import Saver
from megatron_bridge.errors import UserError
from megatron_bridge.optimizer import Optimizer
from megatron_bridge.world import World

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Found:
    path: Path
    progress: Progress
    settings: dict[str, Any]  # those in force when it was saved


def _verified(path: Path, world: World, identity: dict[str, Any]) -> Found:
    """The ranks share the reading."""
    manifest = Manifest.read(path)
    refuse_another(path, manifest.info["identity"], identity)
    if damage := [text for text in world.gather(manifest.damage(path, world.rank, world.size)) if text]:
        raise DamagedCheckpointError(damage[0])
    return Found(path, Progress(**manifest.info["progress"]), manifest.info["settings"])


def find(folder: Folder, branch_from: str | None, world: World, identity: dict[str, Any]) -> Found | None:
    """The latest checkpoint that is whole. Later ones, which are not, are set aside and never deleted."""
    damaged: dict[Path, str] = {}
    candidates = [*reversed(world.broadcast(folder.saved()).values())] or ([Path(branch_from)] if branch_from else [])
    for path in candidates:
        try:
            found = _verified(path, world, identity)
        except DamagedCheckpointError as error:
            damaged[path] = str(error)
            continue
        world.gather(None)  # no rank is still reading them
        for other, why in damaged.items() if world.rank == 0 else ():
            aside = other.with_name(f"{other.name}.damaged-{len(list(other.parent.glob(other.name + '.*'))) + 1}")
            log.warning(
                "A checkpoint is damaged: %s. It is now %s, and %s is used.", why, other.rename(aside), path.name
            )
        return found
    if damaged:
        raise UserError(
            f"No checkpoint is whole: {'; '.join(damaged.values())}. Nothing was deleted. "
            "Restore the files, or give a new --output to start again."
        )
    return None


class Checkpoints:
    def __init__(self, folder: Folder, optimizer: Optimizer, keep: Run, info: dict[str, Any]) -> None:
        """`info` goes into every checkpoint."""
        self.folder, self.optimizer, self.keep, self.info = folder, optimizer, keep, info
        policy = optimizer.policy
        self.saver = Saver(policy.world, optimizer.state(copies=False), policy.table.tensors)
        self.latest: int | None = None  # the step that was last saved in this folder

    def load(self, found: Found) -> None:
        Reader(found.path).read(self.optimizer.state())
        self.optimizer.resume(found.progress.updates)
        self.latest = found.progress.step if found.path.parent == self.folder.checkpoints else None

    def snapshot(self) -> None:
        self.saver.snapshot()

    def write(self, progress: Progress) -> None:
        """Write the snapshot in the background."""
        self.saver.write(
            self.folder.checkpoint_of(progress.step), {**self.info, "progress": asdict(progress)}, self._prune
        )
        self.latest = progress.step

    def save_now(self, progress: Progress) -> None:
        if progress.step and progress.step != self.latest:
            self.snapshot()
            self.write(progress)
        self.saver.wait()

    def _prune(self) -> None:
        saved = self.folder.saved()
        kept = {*list(saved)[-self.keep.keep_last :], best_step(saved)}
        for step, path in saved.items():
            if step not in kept and not (self.keep.keep_every and step % self.keep.keep_every == 0):
                shutil.rmtree(path.rename(path.with_name(f".{path.name}.deleting")))  # never half there
