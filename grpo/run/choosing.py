"""Choosing one of a run's checkpoints, and opening the model that it was trained from."""

from pathlib import Path

from grpo.run.folder import RunFolder
from megatron_bridge.checkpoint.manifest import Manifest
from megatron_bridge.errors import UserError
from megatron_bridge.source import Source


def choose_checkpoint(folder: RunFolder, step: str | None) -> Path:
    """`step` is a number or "best". None is the latest."""
    saved = folder.saved()
    if not saved:
        raise UserError(f"{folder.path} has no checkpoint. Give the folder that was a run's --output.")
    if step is None:
        return saved[max(saved)]
    advice = f"Give --step one of: {', '.join(map(str, saved))}."
    if step == "best":
        best = folder.best_steps()
        if not best:
            raise UserError(f"No checkpoint of {folder.path} was evaluated. {advice}")
        return saved[best[-1]]
    if not step.isdecimal() or len(step) > 18 or int(step) not in saved:
        raise UserError(f"There is no checkpoint of step {step} in {folder.path}. {advice}")
    return saved[int(step)]


def open_source_of(checkpoint: Path, model: str | None) -> Source:
    """Checks the checkpoint too. `model` is where the source is now, if it has moved.

    Frozen tensors, the config and the tokenizer are not in a checkpoint, and come from the source.
    """
    manifest = Manifest.read(checkpoint)
    if damage := manifest.damage(checkpoint):
        raise UserError(f"The checkpoint is damaged: {damage}. Give another --step.")
    settings = manifest.info["settings"]
    identity = manifest.info["identity"]
    source = Source.open(model or settings["model"], settings["model_overrides"], identity["fingerprint"])
    if any(identity.get(key, value) != value for key, value in source.fingerprints.items()):
        raise UserError(f"{source.folder} is not the model that this run started from. Give that one as --model.")
    return source
