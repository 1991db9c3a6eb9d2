"""The loss of each token. All tensors are [tokens]."""

import torch
from torch import Tensor


def clipped_surrogate(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def token_losses(logprobs: Tensor, old: Tensor, gap: Tensor, advantages: Tensor) -> Tensor:
    """`old` is the trainer's log-prob before the update, and `gap` is that minus the sampler's."""
    return gap.exp().clamp(max=2.0) * clipped_surrogate((logprobs - old).exp(), advantages, 0.2, 0.28)
