"""Which parts stay on the device in the phases that don't need them.

The cache and the micro-batch are sized first, as if every part left. Whatever still fits then stays.
"""

from typing import NamedTuple

Phases = dict[str, dict[str, float]]  # bytes, by phase and by the names in advice.NAMES


class MovablePart(NamedTuple):
    nbytes: float
    adds_if_kept: Phases


def movable_parts(
    phases: Phases, trainer: dict[str, float], engine: dict[str, float], frozen_models: dict[str, float]
) -> dict[str, MovablePart]:
    """The table of parts, by what it costs to move a byte of them, dearest first.

    `trainer` and `engine` are their parts' bytes, and are empty if the two don't take turns.
    """
    parts = {}

    def add_trainer_part(name: str, idle_phases: list[str]) -> None:
        if trainer:
            parts[name] = MovablePart(trainer[name], {phase: {name: trainer[name]} for phase in idle_phases})

    add_trainer_part("parameters", ["generate"])  # copied both ways
    add_trainer_part("optimizer", ["generate", "swap"])  # the way back is hidden behind the backward pass
    for role, nbytes in frozen_models.items():  # copied one way
        adds = {phase: {"frozen_weights": nbytes} for phase in phases}
        if role in phases:  # where it would take the gradients' place
            adds[role] = {"gradients": phases["train"].get("gradients", 0) - phases[role]["gradients"]}
        parts[role] = MovablePart(nbytes, adds)
    if engine:  # this and the gradients are only freed
        adds = {phase: engine for phase in phases if phase not in ("generate", "swap")}
        parts["engine"] = MovablePart(sum(engine.values()), adds | {"swap": {"cache": engine["cache"]}})
    add_trainer_part("gradients", ["generate", "swap"])
    return parts


def keep_what_fits(phases: Phases, parts: dict[str, MovablePart], room: float) -> tuple[Phases, dict[str, float]]:
    """Returns the phases with the parts that stay, and the bytes of each part that leaves."""
    offloaded = {}
    for name, part in parts.items():
        fuller = {phase: _added(phases[phase], sizes) for phase, sizes in part.adds_if_kept.items()}
        if all(sum(sizes.values()) <= room for sizes in fuller.values()):
            phases = phases | fuller
        else:
            offloaded[name] = part.nbytes
    return phases, offloaded


def _added(sizes: dict[str, float], more: dict[str, float]) -> dict[str, float]:
    return sizes | {name: sizes.get(name, 0) + nbytes for name, nbytes in more.items()}
