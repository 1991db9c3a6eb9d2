"""Where a step's rollouts come from: the engine, or files."""

import logging
from typing import Protocol

from grpo.config import Settings
from grpo.data.feed import Feed, PromptSet
from grpo.rollout.figures import describe, pass_at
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
        s = self.settings.sampling
        self.turns.to_engine()
        self.sampler.reward_seconds = 0.0
        with self.phases("generate"):
            prompts, dropped = self.feed.draw(s.prompts_per_step)
            rollouts = self.sampler.sample(
                prompts, Draw(s.group_size, s.max_new_tokens or 0, s.temperature, s.seed, step)
            )
        self.phases.move(self.sampler.reward_seconds, "generate", "reward")
        if dropped and not self.told_of_dropping:
            log.warning("Prompts longer than --max-prompt-tokens are dropped. data/dropped_prompts counts them.")
            self.told_of_dropping = True
        return rollouts, describe(rollouts, "train") | {
            "data/dropped_prompts": dropped,
            "data/epochs": self.feed.epochs,
        }

    def evaluate(self) -> tuple[list[Rollout], dict[str, float]]:
        s, e = self.settings.sampling, self.settings.evaluation
        temperature = s.temperature if e.eval_temperature is None else e.eval_temperature
        draw = Draw(e.eval_samples, s.max_new_tokens or 0, temperature, s.seed, step=0)
        self.turns.to_engine()
        with self.phases("eval"):
            rollouts = self.sampler.sample([prompt for prompts in self.held_out.values() for prompt in prompts], draw)
        figures = describe(rollouts, "eval") | {
            f"eval/pass@{k}": v for k, v in pass_at([(r.group, r.reward) for r in rollouts], draw.samples).items()
        }
        return rollouts, figures
