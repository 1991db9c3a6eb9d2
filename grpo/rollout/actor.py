"""Where a step's rollouts come from: the engine, or files."""

import logging
from collections import defaultdict
from dataclasses import replace
from typing import Protocol

from grpo.config import Settings
from grpo.data.feed import Feed, PromptSet
from grpo.rollout.figures import describe, describe_evaluation, rewards_by_group
from grpo.rollout.records import Rollout
from grpo.rollout.replay import Replay
from grpo.rollout.sampler import Draw, Sampler
from grpo.rollout.turns import Turns
from grpo.run.phases import Phases

log = logging.getLogger(__name__)


class Actor(Protocol):
    @property
    def position(self) -> int:
        """In the data."""

    def rollouts(self, step: int) -> tuple[list[Rollout], dict[str, float]]:
        """The step's scored rollouts, on every rank, and figures about them."""

    def evaluate(self) -> tuple[list[Rollout], dict[str, float]]: ...

    def rest(self) -> None:
        """Leave the device to the trainer."""

    def refresh(self) -> None:
        """Take the trainer's weights."""


class Replaying:
    def __init__(self, replay: Replay, position: int) -> None:
        self.replay, self.position = replay, position

    def rollouts(self, step: int) -> tuple[list[Rollout], dict[str, float]]:
        rollouts = self.replay.rollouts(step)
        return rollouts, describe(rollouts, "train")

    def evaluate(self) -> tuple[list[Rollout], dict[str, float]]:
        raise RuntimeError("A replay has no engine to evaluate with.")

    def rest(self) -> None: ...

    def refresh(self) -> None: ...


class Sampling:
    def __init__(
        self, settings: Settings, sampler: Sampler, turns: Turns, feed: Feed, held_out: list[PromptSet], phases: Phases
    ) -> None:
        self.settings, self.sampler, self.turns, self.feed, self.phases = settings, sampler, turns, feed, phases
        self.held_out = {prompts.name: prompts.all() for prompts in held_out if settings.evaluation.eval_every}
        for prompts in held_out:
            if dropped := len(prompts.indices) - len(self.held_out.get(prompts.name, prompts.indices)):
                log.warning(
                    "%d evaluation prompts of %s are longer than --max-prompt-tokens, and dropped.",
                    dropped,
                    prompts.rows.name,
                )
        self.rest, self.refresh = turns.to_trainer, turns.to_engine
        self.told_of_dropping = False

    @property
    def position(self) -> int:
        return self.feed.position

    def rollouts(self, step: int) -> tuple[list[Rollout], dict[str, float]]:
        self.turns.to_engine()
        self.sampler.reward_seconds = 0.0
        with self.phases("generate"):
            rollouts, dropped = self._sample(step)
        self.phases.move(self.sampler.reward_seconds, "generate", "reward")
        if dropped and not self.told_of_dropping:
            log.warning("Prompts longer than --max-prompt-tokens are dropped. data/dropped_prompts counts them.")
            self.told_of_dropping = True
        return rollouts, describe(rollouts, "train") | {
            "data/dropped_prompts": dropped,
            "data/epochs": self.feed.epochs,
        }

    def _sample(self, step: int) -> tuple[list[Rollout], int]:
        """Also returns how many prompts were too long. Under dynamic sampling, surplus groups are marked as dropped."""
        wanted, draw = self.settings.sampling.prompts_per_step, Draw.of(self.settings.sampling, step)
        rollouts, too_long = list[Rollout](), 0
        for round_ in range(1 + self.settings.objective.dynamic_sampling):
            prompts, skipped = self.feed.draw(wanted)
            rollouts += self.sampler.sample(prompts, draw, first_group=round_ * wanted)
            too_long += skipped
            flat = {group: len(set(rewards)) == 1 for group, rewards in rewards_by_group(rollouts).items()}
            if list(flat.values()).count(False) >= wanted:
                break
        surplus = set(sorted(flat, key=lambda group: flat[group])[wanted:])
        return [replace(rollout, dropped=rollout.group in surplus) for rollout in rollouts], too_long

    def evaluate(self) -> tuple[list[Rollout], dict[str, float]]:
        e, draw = self.settings.evaluation, Draw.of(self.settings.sampling, step=0)
        draw = replace(draw, samples=e.eval_samples, top_p=e.eval_top_p or draw.top_p)
        draw = draw if e.eval_temperature is None else replace(draw, temperature=e.eval_temperature)
        draw = replace(draw, max_tokens=e.eval_max_new_tokens, max_total=None) if e.eval_max_new_tokens else draw
        self.turns.to_engine()
        with self.phases("eval"):
            rollouts = self.sampler.sample([prompt for prompts in self.held_out.values() for prompt in prompts], draw)

        set_of = [name for name, prompts in self.held_out.items() for _ in prompts]
        subsets = defaultdict(list, eval=rollouts)
        for rollout in rollouts:
            if len(self.held_out) > 1:
                subsets[f"eval/set/{set_of[rollout.group]}"].append(rollout)
            if rollout.data_source:
                subsets[f"eval/source/{rollout.data_source}"].append(rollout)
        described = (describe_evaluation(subset, draw.samples, prefix) for prefix, subset in subsets.items())
        return rollouts, {name: value for figures in described for name, value in figures.items()}
