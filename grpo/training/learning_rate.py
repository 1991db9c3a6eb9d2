"""The learning rate, as a function of the step alone."""

import math

from grpo.config.parts import ScheduleConfig


def learning_rate(config: ScheduleConfig, step: int) -> float:
    """Steps count from 1. The decay starts after the warm-up, and would reach its floor one step after the last."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    progress = (step - 1 - config.warmup_steps) / max(config.steps - config.warmup_steps, 1)
    remaining = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return config.lr * (1 - (1 - config.min_lr_share) * (1 - remaining[config.decay]))
