"""Scored rollouts -> advantages -> a gradient -> an update."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from grpo.config import Settings
from grpo.objective.advantages import group_advantages
from grpo.objective.loss import token_losses
from grpo.rollout.records import Rollout
from megatron_bridge.optimizer import Optimizer
from megatron_bridge.packing import Sample
from megatron_bridge.policy import Distribution, Policy, Scores


def advantages_of(rollouts: Sequence[Rollout]) -> list[float]:
    groups = defaultdict(list)
    for i, rollout in enumerate(rollouts):
        groups[rollout.group].append(i)
    advantages = torch.zeros(len(rollouts), dtype=torch.float64)
    for members in groups.values():
        advantages[members] = group_advantages(advantages.new_tensor([rollouts[i].reward for i in members]))
    return advantages.tolist()


def gradient(
    policy: Policy,
    rollouts: Sequence[Rollout],
    temperature: float,
    replay_routes: bool = False,
    skip_zeros: bool = True,
) -> dict[str, float]:
    """Leave the objective's gradient in the policy, and return the step's figures."""
    rollouts = [rollout for rollout in rollouts if rollout.reward is not None]
    advantages = advantages_of(rollouts)
    tokens = sum(len(rollout.completion_ids) for rollout in rollouts)
    kept = [i for i, advantage in enumerate(advantages) if advantage or not skip_zeros]
    # One group always goes through, so that the gap between trainer and engine is measured at every step.
    kept = kept or [i for i, rollout in enumerate(rollouts) if rollout.group == rollouts[0].group]
    trained = [rollouts[i] for i in kept]

    def loss(scores: Scores) -> tuple[Tensor, dict[str, Tensor]]:
        if not scores.samples:
            return scores.logprobs.sum(), {}
        mine, old = [trained[i] for i in scores.samples], scores.logprobs.detach()
        lengths = [len(rollout.completion_ids) for rollout in mine]
        advantage = torch.cat(
            [old.new_full((n,), advantages[kept[i]]) for i, n in zip(scores.samples, lengths, strict=True)]
        )
        sampler = [
            part if r.logprobs is None else old.new_tensor(r.logprobs)
            for r, part in zip(mine, old.split(lengths), strict=True)
        ]
        gap = old - torch.cat(sampler)
        value = token_losses(scores.logprobs, old, gap, advantage).sum() / tokens
        return value, {
            "loss": value.detach(),
            "entropy": scores.entropy.detach().sum(),
            "token_mult_prob_error": gap.double().abs().exp().sum(),
            "gen_kl_error": (gap.double().expm1() - gap).sum(),
        }

    samples = [Sample(r.prompt_ids, r.completion_ids, r.routed_experts if replay_routes else None) for r in trained]
    vocabs = [rollout.sampled_vocab for rollout in rollouts]
    sums = policy.backward(samples, loss, Distribution(temperature, None if None in vocabs else max(vocabs)))
    count = sum(len(rollout.completion_ids) for rollout in trained)
    return {f"train/{name}": value / (1 if name == "loss" else count) for name, value in sums.items()} | {
        "train/tokens": count
    }


class Learner:
    def __init__(self, optimizer: Optimizer, settings: Settings) -> None:
        self.optimizer, self.settings = optimizer, settings

    def update(self, rollouts: Sequence[Rollout], step: int) -> dict[str, float]:
        s = self.settings
        figures = gradient(
            self.optimizer.policy,
            rollouts,
            s.sampling.temperature,
            s.model.router_replay,
            s.libraries.skip_zero_advantages,
        )
        norm = self.optimizer.step(s.optimization.lr)
        return figures | {
            "train/grad_norm": norm,
            "train/lr": s.optimization.lr,
            "train/skipped_updates": int(not math.isfinite(norm)),
        }
