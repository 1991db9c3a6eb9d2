"""What each --loss stands for. Any part can then be changed by its own flag."""

from dataclasses import dataclass, replace
from typing import Literal

from grpo.config.schema import ObjectiveSettings


@dataclass(frozen=True, kw_only=True)
class LossPreset:
    surrogate: Literal["ppo", "cispo", "sapo"] = "ppo"
    episode_ratio: bool = False
    clip_low: float = 0.2
    clip_high: float = 0.2
    aggregation: Literal["token", "sequence", "constant"] = "token"
    scale_advantages: bool = True


LOSS_PRESETS = {
    "dapo": LossPreset(clip_high=0.28),
    "grpo": LossPreset(aggregation="sequence"),
    "dr_grpo": LossPreset(aggregation="constant", scale_advantages=False),
    "gspo": LossPreset(aggregation="sequence", episode_ratio=True, clip_low=3e-4, clip_high=4e-4),
    "cispo": LossPreset(surrogate="cispo", clip_low=1.0, clip_high=4.0),
    "sapo": LossPreset(surrogate="sapo", aggregation="sequence"),
}


def preset_with_flags(objective: ObjectiveSettings) -> LossPreset:
    preset = LOSS_PRESETS[objective.loss]
    given = {key: value for key, value in objective if value is not None and hasattr(preset, key)}
    return replace(preset, **given)
