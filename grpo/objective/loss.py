"""The loss of each token. Tensors are [tokens], with whole completions one after the other."""

from typing import NamedTuple

import torch
from torch import Tensor

from grpo.objective.recipe import Parts

SAPO_TEMPERATURES = (1.0, 1.05)  # for positive advantages, and for negative ones
MAX_LOG_RATIO = 20.0  # so that no ratio overflows


class Tokens(NamedTuple):
    logprobs: Tensor  # the only one with a gradient, besides the entropy
    entropy: Tensor
    old: Tensor  # the trainer's log-probs before the step's first update
    sampler: Tensor
    reference: Tensor | None
    advantages: Tensor
    lengths: Tensor  # [completions]


def _completion_sums(values: Tensor, lengths: Tensor) -> Tensor:
    """For each token, the sum over its completion."""
    return torch.stack([part.sum() for part in values.split(lengths.tolist())]).repeat_interleave(lengths)


def ratios(parts: Parts, tokens: Tokens) -> Tensor:
    log_ratio = tokens.logprobs - tokens.old
    if parts.sequence_ratio:
        log_ratio = _completion_sums(log_ratio, tokens.lengths) / tokens.lengths.repeat_interleave(tokens.lengths)
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()


def surrogate(parts: Parts, ratio: Tensor, logprobs: Tensor, advantages: Tensor) -> Tensor:
    clipped = ratio.clamp(1 - parts.clip_low, 1 + parts.clip_high)
    if parts.surrogate == "cispo":
        return -clipped.detach() * advantages * logprobs
    if parts.surrogate == "sapo":
        temperature = torch.where(advantages > 0, *SAPO_TEMPERATURES)
        return -torch.sigmoid(temperature * (ratio - 1)) * 4 / temperature * advantages
    loss = -torch.minimum(ratio * advantages, clipped * advantages)
    if parts.dual_clip is not None:
        loss = torch.where(advantages < 0, torch.minimum(loss, -parts.dual_clip * advantages), loss)
    return loss


def importance_weights(parts: Parts, tokens: Tokens) -> Tensor:
    """For the difference between the sampler and the trainer."""
    gap = tokens.old - tokens.sampler
    if parts.correction == "none":
        return torch.ones_like(gap)
    weights = (gap if parts.correction_level == "token" else _completion_sums(gap, tokens.lengths)).exp()
    bounded = weights.clamp(parts.correction_min, parts.correction_max)
    return bounded if parts.correction == "truncate" else bounded * (bounded == weights)


def kl(estimator: str, logprobs: Tensor, reference: Tensor) -> Tensor:
    log_ratio = logprobs - reference
    if estimator == "k3":
        return (-log_ratio).clamp(max=MAX_LOG_RATIO).expm1() + log_ratio
    return log_ratio if estimator == "k1" else log_ratio.square() / 2


def token_losses(parts: Parts, tokens: Tokens) -> Tensor:
    losses = importance_weights(parts, tokens) * surrogate(
        parts, ratios(parts, tokens), tokens.logprobs, tokens.advantages
    )
    if tokens.reference is not None:
        losses = losses + parts.kl_coef * kl(parts.kl_estimator, tokens.logprobs, tokens.reference)
    return losses - parts.entropy_coef * tokens.entropy if parts.entropy_coef else losses


def completion_weights(aggregation: str, lengths: list[int], limit: int) -> list[float]:
    """What a token of each completion counts for, given all completions of the update."""
    if aggregation == "sequence":
        return [1 / (len(lengths) * length) for length in lengths]
    return [1 / (sum(lengths) if aggregation == "token" else len(lengths) * limit)] * len(lengths)
