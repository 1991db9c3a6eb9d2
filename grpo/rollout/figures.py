"""What there is to say about a list of rollouts."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from grpo.rollout.records import Rollout


def rewards_by_group(rollouts: Iterable[Rollout]) -> dict[int, list[float]]:
    groups = defaultdict(list)
    for rollout in rollouts:
        if rollout.reward is not None:
            groups[rollout.group].append(rollout.reward)
    return groups


def describe(rollouts: Sequence[Rollout], prefix: str) -> dict[str, float]:
    groups = rewards_by_group(rollouts).values()
    parts = defaultdict(list)
    for rollout in rollouts:
        for name, value in rollout.scores.items():
            parts[name].append(value)
    figures = {
        "reward": fmean([reward for group in groups for reward in group] or [math.nan]),
        "reward_failures": sum(rollout.reward is None for rollout in rollouts),
        "completion_length": fmean(len(rollout.completion_ids) for rollout in rollouts),
        "truncated": fmean(rollout.finish_reason == "length" for rollout in rollouts),
        **{f"rewards/{name}": fmean(values) for name, values in parts.items()},
    }
    return {f"{prefix}/{name}": value for name, value in figures.items()}


def pass_at(outcomes: Iterable[tuple[int, bool]], samples: int) -> dict[int, float]:
    """The unbiased estimate (Chen et al., 2021) for k = 1, 2, 4 ... `samples`, from (group, correct) pairs."""
    passes = defaultdict[int, int](int)
    for group, correct in outcomes:
        passes[group] += correct
    ks = sorted({samples, *(2**i for i in range(samples.bit_length()))})
    return {k: fmean(1 - math.comb(samples - n, k) / math.comb(samples, k) for n in passes.values()) for k in ks}


def describe_evaluation(rollouts: Sequence[Rollout], samples: int, prefix: str) -> dict[str, float]:
    passes = pass_at(((rollout.group, rollout.correct) for rollout in rollouts), samples)
    return (
        describe(rollouts, prefix)
        | {f"{prefix}/accuracy": passes[1]}
        | {f"{prefix}/pass@{k}": p for k, p in passes.items()}
    )
