"""How much better each completion was than the others of its prompt."""

import torch
from torch import Tensor


def group_advantages(rewards: Tensor, baseline: str = "mean", scale: bool = True) -> Tensor:
    """[group] -> [group]. Exactly 0 where all rewards are equal."""
    if rewards.min() == rewards.max():
        return torch.zeros_like(rewards)
    expected = rewards.mean() if baseline == "mean" else (rewards.sum() - rewards) / (len(rewards) - 1)
    return (rewards - expected) / (rewards.std() + 1e-6 if scale else 1)


def overlong_penalty(length: int, limit: int, buffer: int, factor: float) -> float:
    """DAPO's shaping: 0 up to `buffer` tokens before the limit, and then rising to `factor` at it."""
    return factor * min(max(length - (limit - buffer), 0) / buffer, 1) if buffer else 0.0
