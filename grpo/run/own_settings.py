"""On a resume or a branch, a setting that is not given keeps the run's own value."""

import logging
from pathlib import Path
from typing import Any

from grpo.config.schema import Settings, flag
from grpo.config.task_settings import data_by_name
from grpo.config.yaml_files import overlaid, read_config_file, without_masked_arguments
from grpo.run.folder import RunFolder
from megatron_bridge.checkpoint.manifest import MANIFEST, DamagedCheckpointError, Manifest
from megatron_bridge.errors import UserError
from megatron_bridge.spec.layout import AXES, Layout

log = logging.getLogger(__name__)

LAYOUT_KEYS = (*AXES, "rollout_tp")
# A branch is a new run, so these are not its own.
NOT_BRANCHED_KEYS = ("output", "resume_from", "time_limit", "profile", "profile_growth")
# Where the key is given, the run's own values of these would override it.
REPLACED_BY = {"data": ("rollouts",), "rollouts": ("sft", "steps"), "reward": ("sft",)}
WEIGHTS_OF = {"data": "data_weights", "reward": "reward_weights"}


def with_the_runs_own_settings(given: dict[str, Any], ranks: int | None) -> dict[str, Any]:
    """Fills in what is not given, from the run in --output or else from the checkpoint of --resume-from.

    `ranks` is how many were started, or None if any number will do.
    """
    origin, stored = _stored_settings(Settings.of(given))
    if origin is None:
        return given
    values = overlaid_on_a_run(stored, given, ranks)
    defaults = Settings().flat()
    if kept := [flag(key) for key, value in values.items() if key not in given and value != defaults[key]]:
        log.info("Not given, and so as in %s: %s", origin, ", ".join(kept))
    return values


def overlaid_on_a_run(stored: dict[str, Any], given: dict[str, Any], ranks: int | None) -> dict[str, Any]:
    """Returns the given settings, and those of the run that still go with them."""
    outdated = _outdated_keys(given, stored, ranks)
    values = overlaid({key: value for key, value in stored.items() if key not in outdated}, given)
    if "data_settings" not in given and values.get("data_settings"):
        values["data_settings"] = _of_remaining_sets(Settings.of(values))
    return values


def settings_of_checkpoint(checkpoint: Path) -> dict[str, Any]:
    try:
        return without_masked_arguments(Manifest.read(checkpoint).info["settings"], str(checkpoint))
    except DamagedCheckpointError as error:
        raise UserError(f"The checkpoint is damaged: {error}. Give another.") from error


def _stored_settings(given: Settings) -> tuple[Path | None, dict[str, Any]]:
    """Returns where they are from, and the settings. A new run has none."""
    folder = RunFolder(Path(given.run.output or ""))
    if given.run.output and folder.has_settings():
        folder.read_identity()  # which refuses another program's folder
        return folder.config, read_config_file(folder.config)
    checkpoint = Path(given.run.resume_from or "")
    if given.run.resume_from and (checkpoint / MANIFEST).exists():
        stored = settings_of_checkpoint(checkpoint)
        return checkpoint, {key: value for key, value in stored.items() if key not in NOT_BRANCHED_KEYS}
    return None, {}


def _outdated_keys(given: dict[str, Any], stored: dict[str, Any], ranks: int | None) -> list[str]:
    """Returns the stored settings that belong to a value that the command replaces."""
    both = Settings.of(overlaid(stored, given))
    outdated = [replaced for key, keys in REPLACED_BY.items() if given.get(key) for replaced in keys]
    lengths = {key: len(value) if isinstance(value, list) else 1 for key, value in both.flat().items()}
    outdated += [weights for key, weights in WEIGHTS_OF.items() if key in given and lengths[key] != lengths[weights]]
    if given.get("eval_data") and not stored.get("eval_data") and not stored.get("eval_every"):
        outdated.append("eval_every")  # it was 0 only for want of --eval-data

    layout = Layout(**{axis: getattr(both.layout, axis) for axis in AXES})
    fits = ranks is None or (ranks % layout.fewest_ranks == 0 and ranks % (both.layout.rollout_tp or 1) == 0)
    names_a_whole_layout = "model" in given and not given.keys().isdisjoint(AXES)
    if names_a_whole_layout or not fits:
        outdated += LAYOUT_KEYS
    return outdated


def _of_remaining_sets(settings: Settings) -> dict[str, Any]:
    names = data_by_name("data", settings.data.data) | data_by_name("eval_data", settings.evaluation.eval_data)
    return {name: own for name, own in settings.data.data_settings.items() if name in names}
