"""The learning rate, as a function of the step alone."""

import math

from grpo.config import Optimization


def learning_rate(settings: Optimization, step: int, steps: int) -> float:
    """Steps count from 1. The decay starts after the warm-up, and would reach its floor one step after the last."""
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    done = (step - 1 - settings.warmup_steps) / max(steps - settings.warmup_steps, 1)
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.lr_decay]
    return settings.lr * (1 - (1 - settings.min_lr_share) * (1 - left))
