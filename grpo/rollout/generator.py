"""Where a step's rollouts come from: the engine, or files. Every method is collective."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Protocol

from grpo.config.parts import GenerationConfig
from grpo.data.loader import DataLoader, PromptSet
from grpo.data.prompts import Prompt
from grpo.rollout.replay import Replay
from grpo.rollout.sampler import Sampler
from grpo.rollout.statistics import evaluation_metrics
from grpo.rollout.summaries import all_gather_episodes
from grpo.types import Rollout
from megatron_bridge.parallel.world import World


@dataclass(frozen=True, kw_only=True)
class GenerationReport:
    """What the latest step's generation has to tell, beside its rollouts."""

    metrics: dict[str, float] = field(default_factory=dict)
    reward_seconds: float = 0.0


class RolloutGenerator(Protocol):
    report: GenerationReport

    @property
    def data_position(self) -> int: ...

    def generate(self, step: int) -> list[Rollout]:
        """This rank's share of the step's rollouts, scored."""

    def evaluate(self) -> tuple[list[Rollout], dict[str, float]]:
        """This rank's share of the rollouts on the held-out prompts, and the metrics of them all."""


class ReplayGenerator:
    def __init__(self, replay: Replay, world: World, data_position: int) -> None:
        self.replay = replay
        self.world = world
        self.data_position = data_position
        self.report = GenerationReport()

    def generate(self, step: int) -> list[Rollout]:
        return self.replay.read_share(step, self.world)

    def evaluate(self) -> tuple[list[Rollout], dict[str, float]]:
        raise RuntimeError("A replay has no engine to evaluate with.")


class SamplingGenerator:
    def __init__(
        self, config: GenerationConfig, sampler: Sampler, loader: DataLoader, held_out: list[PromptSet]
    ) -> None:
        self.config = config
        self.sampler = sampler
        self.loader = loader
        self.world = sampler.world
        self.report = GenerationReport()
        self.held_out = {prompts.name: prompts.all_with_a_warning() for prompts in held_out}

    @property
    def data_position(self) -> int:
        return self.loader.position

    def generate(self, step: int) -> list[Rollout]:
        """With dynamic sampling (DAPO), more rounds replace the groups whose rewards are all equal."""
        wanted = self.config.prompts_per_step
        self.sampler.reward_seconds = 0.0
        self.sampler.reward_timeouts = 0
        rollouts: list[Rollout] = []
        too_long = 0
        for round_number in range(1 + self.config.extra_rounds):
            prompts, skipped = self.loader.draw(wanted)
            too_long += skipped
            rollouts += self.sampler.sample(prompts, self.config.training, step, first_group=round_number * wanted)
            informative, uniform = self._groups_by_variance(rollouts)
            if len(informative) >= wanted:
                break
        surplus = set((informative + uniform)[wanted:])

        metrics = {"data/dropped_prompts": too_long, "data/epochs": self.loader.epochs}
        metrics["train/reward_timeouts"] = self.sampler.reward_timeouts
        self.report = GenerationReport(metrics=metrics, reward_seconds=self.sampler.reward_seconds)
        return [replace(rollout, dropped=rollout.group in surplus) for rollout in rollouts]

    def _groups_by_variance(self, rollouts: list[Rollout]) -> tuple[list[int], list[int]]:
        """The groups of all ranks whose rewards differ, and those whose rewards are all equal."""
        own = [(rollout.group, rollout.reward) for rollout in rollouts if rollout.reward is not None]
        rewards = defaultdict(set)
        for group, reward in sorted(self.world.all_gather_lists(own)):
            rewards[group].add(reward)
        informative = [group for group in rewards if len(rewards[group]) > 1]
        uniform = [group for group in rewards if len(rewards[group]) == 1]
        return informative, uniform

    def evaluate(self) -> tuple[list[Rollout], dict[str, float]]:
        prompts: list[Prompt] = []
        set_of_group: list[str] = []
        for name, of_set in self.held_out.items():
            prompts += of_set
            set_of_group += [name] * len(of_set)
        rollouts = self.sampler.sample(prompts, self.config.evaluation, step=0)

        episodes = all_gather_episodes(rollouts, self.world)
        subsets = defaultdict(list, eval=episodes)
        for episode in episodes:
            if len(self.held_out) > 1:
                subsets[f"eval/set/{set_of_group[episode.group]}"].append(episode)
            if source := episode.pieces[0].data_source:
                subsets[f"eval/source/{source}"].append(episode)
        metrics: dict[str, float] = {}
        for prefix, subset in subsets.items():
            metrics |= evaluation_metrics(subset, self.config.evaluation.group_size, prefix)
        return rollouts, metrics
