"""Taking a run folder, and finding where its run left off."""

import contextlib
import logging
import re
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from grpo.config.schema import SECTION_OF, Settings, flag
from grpo.run.folder import RunFolder, refuse_another_run
from grpo.types import TrainState
from megatron_bridge.checkpoint.manifest import DamagedCheckpointError, Manifest
from megatron_bridge.errors import UserError
from megatron_bridge.parallel.world import World

log = logging.getLogger(__name__)

FREE_SECTIONS = ("layout", "libraries", "run")  # these don't change what is learned, so a change is not announced

SettingChanges = dict[str, tuple[Any, Any]]  # the old value and the new


@dataclass(frozen=True, kw_only=True)
class FoundCheckpoint:
    path: Path
    state: TrainState
    settings: dict[str, Any]  # those in force when it was saved


def claim_folder(
    settings: Settings, identity: dict[str, Any], world: World, closing: contextlib.ExitStack
) -> RunFolder:
    """Rank 0 holds its lock until `closing` ends. Collective."""
    name = re.sub(r"[^\w.]+", "-", Path(settings.model.model).name).lower()
    folder = RunFolder(Path(settings.run.output or world.broadcast(f"runs/{name}-{datetime.now():%Y%m%d-%H%M%S}")))
    refusal = None
    try:
        if world.rank == 0:
            closing.enter_context(folder.claimed(identity))
    except UserError as error:
        refusal = error
    if refusal := world.broadcast(refusal):
        raise refusal
    if not all(world.all_gather(folder.identity.exists())):
        raise UserError(f"Not every node sees {folder.path}. Put --output on a file system that they share.")
    return folder


def find_checkpoint(
    folder: RunFolder, branch_from: str | None, world: World, identity: dict[str, Any]
) -> FoundCheckpoint | None:
    """The latest that is whole. Later ones, which are not, are set aside and never deleted. Collective."""
    candidates = list(reversed(world.broadcast(folder.saved()).values()))
    if branch_from and not candidates:
        candidates = [Path(branch_from)]
    damaged: dict[Path, str] = {}
    for path in candidates:
        try:
            found = _verified(path, world, identity)
        except DamagedCheckpointError as error:
            damaged[path] = str(error)
            continue
        world.barrier()  # no rank is still reading them
        if world.rank == 0:
            _set_aside(damaged, used=path)
        return found
    if damaged:
        raise UserError(
            f"No checkpoint is whole: {'; '.join(damaged.values())}. Nothing was deleted. "
            "Restore the files, or give a new --output to start again."
        )
    return None


def resume_state(checkpoint: FoundCheckpoint | None, settings: Settings) -> tuple[TrainState, SettingChanges]:
    """Where to go on from, and the settings that have changed since."""
    if checkpoint is None:
        return TrainState(), {}
    state = replace(checkpoint.state, skipped_in_a_row=0)
    log.info("Resuming after step %d, from %s", state.step, checkpoint.path)
    then = Settings().flat() | checkpoint.settings  # an older version saved fewer settings
    changes = {}
    for key, value in settings.flat().items():
        if then[key] != value and SECTION_OF[key] not in FREE_SECTIONS and key not in ("model", "eval_every"):
            changes[key] = (then[key], value)
            log.info("From step %d on, %s is %s (it was %s)", state.step + 1, flag(key), value, then[key])
    if "data" in changes:
        state = replace(state, position=0)
    return state, changes


def _verified(path: Path, world: World, identity: dict[str, Any]) -> FoundCheckpoint:
    """The ranks share the reading."""
    manifest = Manifest.read(path)
    refuse_another_run(path, manifest.info["identity"], identity)
    for damage in filter(None, world.all_gather(manifest.damage(path, world.rank, world.size))):
        raise DamagedCheckpointError(damage)
    return FoundCheckpoint(path=path, state=TrainState(**manifest.info["progress"]), settings=manifest.info["settings"])


def _set_aside(damaged: dict[Path, str], used: Path) -> None:
    for path, why in damaged.items():
        earlier = len(list(path.parent.glob(f"{path.name}.*")))
        aside = path.rename(path.with_name(f"{path.name}.damaged-{earlier + 1}"))
        log.warning("A checkpoint is damaged: %s. It is now %s, and %s is used.", why, aside, used.name)
