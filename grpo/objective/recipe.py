"""Each --loss as a choice of parts. Any part can then be changed by its own flag. Needs no torch."""

from dataclasses import dataclass
from typing import Any, Literal

from grpo import config

PRESETS: dict[str, dict[str, Any]] = {
    "dapo": dict(clip_high=0.28),
    "grpo": dict(aggregation="sequence"),
    "dr_grpo": dict(aggregation="constant", scale_advantages=False),
    "gspo": dict(aggregation="sequence", sequence_ratio=True, clip_low=3e-4, clip_high=4e-4),
    "cispo": dict(surrogate="cispo", clip_low=1.0, clip_high=4.0),
    "sapo": dict(surrogate="sapo", aggregation="sequence"),
}


@dataclass(frozen=True)
class Parts:
    """config.Objective describes those that are flags."""

    surrogate: Literal["ppo", "cispo", "sapo"] = "ppo"
    sequence_ratio: bool = False  # one ratio a completion: the geometric mean of its tokens'
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float | None = None
    aggregation: Literal["token", "sequence", "constant"] = "token"
    baseline: Literal["mean", "leave_one_out"] = "mean"
    scale_advantages: bool = True
    correction: Literal["truncate", "mask", "none"] = "truncate"
    correction_level: Literal["token", "sequence"] = "token"
    correction_min: float = 0.0
    correction_max: float = 2.0
    kl_coef: float = 0.0
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    entropy_coef: float = 0.0


def parts_of(objective: config.Objective, sampling: config.Sampling) -> Parts:
    given = {key: value for key, value in objective if value is not None and key in Parts.__dataclass_fields__}
    if sampling.truncates:  # the trainer's softmax is over all tokens, so the weight would only be a bias
        given["correction"] = "none"
    return Parts(**PRESETS[objective.loss] | given)
