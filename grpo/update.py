"""Scored rollouts -> advantages -> gradients -> updates."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from grpo.config import Settings
from grpo.objective import loss as losses
from grpo.objective.advantages import group_advantages, overlong_penalty
from grpo.objective.recipe import parts_of
from grpo.objective.schedule import learning_rate
from grpo.rollout.records import Rollout
from megatron_bridge.optimizer import Optimizer
from megatron_bridge.packing import Sample
from megatron_bridge.policy import Distribution, Scores


@dataclass(frozen=True)
class Example:
    """A rollout as an update sees it."""

    rollout: Rollout
    advantage: float
    weight: float = 0.0  # of each of its tokens in the loss
    old: Tensor | None = None  # None in the step's first update, whose own pass gives these log-probs
    reference: Tensor | None = None


class Learner:
    def __init__(self, optimizer: Optimizer, settings: Settings) -> None:
        self.optimizer, self.policy, self.settings = optimizer, optimizer.policy, settings
        self.parts = parts_of(settings.objective, settings.sampling)
        self.limit = settings.sampling.max_new_tokens or 0

    def update(self, rollouts: Sequence[Rollout], step: int) -> dict[str, float]:
        lr = learning_rate(self.settings.optimization, step, self.settings.run.steps or step)
        self.policy.flops = 0
        batches, distribution = self.batches(rollouts)
        sums, norms = Counter[str](), []
        for batch in batches:
            sums.update(self.gradient(batch, distribution))
            norms.append(self.optimizer.step(lr))
        tokens, loss = sums.pop("tokens"), sums.pop("loss") / len(batches)
        figures = {name: value / tokens for name, value in sums.items()}
        figures |= {"loss": loss, "tokens": tokens, "grad_norm": fmean(norms), "lr": lr, "flops": self.policy.flops}
        figures["skipped_updates"] = sum(not math.isfinite(norm) for norm in norms)
        return {f"train/{name}": value for name, value in figures.items()}

    def batches(self, rollouts: Sequence[Rollout]) -> tuple[list[list[Example]], Distribution]:
        """One batch of whole groups for each update, with every log-prob that must be taken before the first."""
        usable = [rollout for rollout in rollouts if rollout.reward is not None and not rollout.dropped]
        groups = [self._advantages(list(group)) for _, group in itertools.groupby(usable, lambda r: r.group)]
        shares = np.array_split(range(len(groups)), min(self.settings.objective.updates_per_step, len(groups)))
        batches = [self._weighted([example for i in share for example in groups[i]]) for share in shares]

        vocabs = [rollout.sampled_vocab or self.policy.source.architecture.vocab for rollout in usable]
        distribution = Distribution(self.settings.sampling.temperature, max(vocabs))
        for batch in batches[1:]:
            old = self.policy.logprobs(self._samples(batch), distribution)
            batch[:] = [replace(example, old=values) for example, values in zip(batch, old, strict=True)]
        if self.parts.kl_coef:
            with self.policy.as_reference():
                for batch in batches:
                    reference = self.policy.logprobs(self._samples(batch), distribution)
                    batch[:] = [replace(e, reference=values) for e, values in zip(batch, reference, strict=True)]
        return batches, distribution

    def _advantages(self, group: list[Rollout]) -> list[Example]:
        o = self.settings.objective
        penalties = [
            overlong_penalty(len(r.completion_ids), self.limit, o.overlong_tokens, o.overlong_penalty) for r in group
        ]
        rewards = torch.tensor(
            [(r.reward or 0) - p for r, p in zip(group, penalties, strict=True)], dtype=torch.float64
        )
        advantages = group_advantages(rewards, self.parts.baseline, self.parts.scale_advantages)
        return [Example(rollout, advantage) for rollout, advantage in zip(group, advantages.tolist(), strict=True)]

    def _weighted(self, batch: list[Example]) -> list[Example]:
        """The weights count every example. Only then are those left out that add nothing to the gradient."""
        lengths = [len(example.rollout.completion_ids) for example in batch]
        weights = losses.completion_weights(self.parts.aggregation, lengths, self.limit)
        batch = [replace(example, weight=weight) for example, weight in zip(batch, weights, strict=True)]
        if self.parts.kl_coef or self.parts.entropy_coef or not self.settings.libraries.skip_zero_advantages:
            return batch
        # One group always goes through, so that the gap between trainer and engine is measured at every step.
        return [e for e in batch if e.advantage] or [e for e in batch if e.rollout.group == batch[0].rollout.group]

    def _samples(self, batch: list[Example]) -> list[Sample]:
        replays = self.settings.model.router_replay
        rollouts = (example.rollout for example in batch)
        return [Sample(r.prompt_ids, r.completion_ids, r.routed_experts if replays else None) for r in rollouts]

    def gradient(self, batch: list[Example], distribution: Distribution) -> dict[str, float]:
        """Leave the loss's gradient in the policy. Returns the loss, and other figures summed over tokens."""

        def loss(scores: Scores) -> tuple[Tensor, dict[str, Tensor]]:
            if not scores.samples:
                return scores.logprobs.sum(), {}
            examples = [batch[i] for i in scores.samples]
            tokens = _tokens(examples, scores)
            weights = tokens.old.new_tensor([example.weight for example in examples]).repeat_interleave(tokens.lengths)
            value = (losses.token_losses(self.parts, tokens) * weights).sum()
            with torch.no_grad():
                gap, ratio = (tokens.old - tokens.sampler).double(), losses.ratios(self.parts, tokens)
                figures = {
                    "loss": value,
                    "tokens": tokens.lengths,
                    "entropy": tokens.entropy,
                    "token_mult_prob_error": gap.abs().exp(),
                    "gen_kl_error": gap.expm1() - gap,
                    "clipped": (ratio < 1 - self.parts.clip_low) | (ratio > 1 + self.parts.clip_high),
                }
                if tokens.reference is not None:
                    figures["kl"] = losses.kl(self.parts.kl_estimator, tokens.logprobs, tokens.reference)
                return value, {name: values.sum() for name, values in figures.items()}

        return self.policy.backward(self._samples(batch), loss, distribution)


def _tokens(examples: list[Example], scores: Scores) -> losses.Tokens:
    now = scores.logprobs.detach()
    lengths = [len(example.rollout.completion_ids) for example in examples]
    old = [mine if e.old is None else e.old.to(now) for e, mine in zip(examples, now.split(lengths), strict=True)]
    sampled = [e.rollout.logprobs for e in examples]
    sampler = [mine if theirs is None else now.new_tensor(theirs) for theirs, mine in zip(sampled, old, strict=True)]
    reference = [example.reference for example in examples if example.reference is not None]
    counts = torch.tensor(lengths, device=now.device)
    return losses.Tokens(
        logprobs=scores.logprobs,
        entropy=scores.entropy,
        old=torch.cat(old),
        sampler=torch.cat(sampler),
        reference=torch.cat(reference).to(now) if reference else None,
        advantages=now.new_tensor([example.advantage for example in examples]).repeat_interleave(counts),
        lengths=counts,
    )
