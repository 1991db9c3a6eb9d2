"""How much better each episode was than the others of its prompt."""

import itertools

import numpy as np
from numpy.typing import NDArray

from grpo.config.parts import AdvantageConfig
from grpo.types import Advantages, Episode

STD_EPSILON = 1e-6


def compute_advantages(episodes: list[Episode], config: AdvantageConfig) -> Advantages:
    """The episodes must be in group order."""
    advantages: Advantages = {}
    trained = (episode for episode in episodes if episode.is_trained_on)
    for _, members in itertools.groupby(trained, lambda episode: episode.group):
        group = list(members)
        penalties = [overlong_penalty(episode.counts.longest_turn or episode.loss_tokens, config) for episode in group]
        rewards = np.array([episode.reward or 0.0 for episode in group]) - penalties
        for episode, advantage in zip(group, group_advantages(rewards, config), strict=True):
            advantages[episode.group, episode.sample] = float(advantage)
    return advantages


def group_advantages(rewards: NDArray[np.float64], config: AdvantageConfig) -> NDArray[np.float64]:
    """(reward - baseline) / standard deviation, as in GRPO (Shao et al., 2024). Exactly 0 where all are equal."""
    if config.baseline == "none":  # supervised training
        return rewards
    if rewards.min() == rewards.max():
        return np.zeros_like(rewards)
    if config.baseline == "mean":
        advantages = rewards - rewards.mean()
    else:
        advantages = rewards - (rewards.sum() - rewards) / (len(rewards) - 1)
    if config.scale:
        advantages = advantages / (rewards.std(ddof=1) + STD_EPSILON)
    return advantages


def overlong_penalty(sampled_tokens: int, config: AdvantageConfig) -> float:
    """DAPO's shaping (Yu et al., 2025): it rises from 0 over the last `overlong_tokens` before a turn's limit."""
    if not config.overlong_tokens:
        return 0.0
    excess = sampled_tokens - (config.max_new_tokens - config.overlong_tokens)
    return config.overlong_penalty * min(max(excess, 0) / config.overlong_tokens, 1)
