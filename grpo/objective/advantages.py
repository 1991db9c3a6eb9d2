"""How much better each completion was than the others of its prompt."""

import torch
from torch import Tensor


def group_advantages(rewards: Tensor) -> Tensor:
    """[group] -> [group]. Exactly 0 where all rewards are equal."""
    if rewards.min() == rewards.max():
        return torch.zeros_like(rewards)
    return (rewards - rewards.mean()) / (rewards.std() + 1e-6)
