"""Prompts -> this rank's share of their episodes, played and scored."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from grpo.config.parts import SamplingParams
from grpo.data.chat_format import ChatFormat
from grpo.data.prompts import Prompt, Tokenizer
from grpo.episodes.agent_pool import AgentPool
from grpo.episodes.agents import Agents, SingleTurn
from grpo.episodes.episode_setup import EpisodeSetup
from grpo.episodes.protocol import EpisodeFinished
from grpo.rewards.checked import CheckedRewards
from grpo.rewards.pool import RewardPool
from grpo.rollout.assignment import assign
from grpo.rollout.played import PlayedEpisode, played_episode
from grpo.rollout.scoring import Scoring
from grpo.rollout.turn_scheduler import EpisodeToPlay, LiveEpisode, TurnScheduler
from grpo.rollout.vllm.engine import Engine
from grpo.types import Rollout
from megatron_bridge.parallel.world import World


class Players(NamedTuple):
    """What plays a rank's episodes, and what scores them."""

    agents: Agents
    rewards: RewardPool
    setup: EpisodeSetup


@contextlib.contextmanager
def started_players(setup: EpisodeSetup, rewards: CheckedRewards, groups_per_rank: float) -> Iterator[Players]:
    with contextlib.ExitStack() as closing:
        pool = None
        if setup.settings.specs:
            workers = min(setup.settings.episode_workers, math.ceil(groups_per_rank))
            pool = closing.enter_context(contextlib.closing(AgentPool(setup, workers)))
        reward_pool = RewardPool(rewards, setup.environment_rewards, pool, setup.has_own_reward)
        closing.enter_context(contextlib.closing(reward_pool))
        yield Players(pool or SingleTurn(), reward_pool, setup)


class Sampler:
    def __init__(
        self, world: World, engine: Engine, tokenizer: Tokenizer, players: Players, should_stop: Callable[[], bool]
    ) -> None:
        self.world = world
        self.engine = engine
        self.chat_format = ChatFormat(tokenizer)
        self.players = players
        self.should_stop = should_stop
        # The caller resets these two.
        self.reward_seconds = 0.0  # spent waiting for scores after the last completion
        self.reward_timeouts = 0

    def sample(self, prompts: list[Prompt], params: SamplingParams, step: int, first_group: int = 0) -> list[Rollout]:
        """All ranks pass the same prompts. Raises StoppedError on every rank if any was told to stop."""
        agents, rewards, setup = self.players
        # A reward that looks at a group's live environments needs them all in one process, at one time.
        keeps_groups_whole = bool(setup.environment_rewards)
        owned, most_open = assign(
            self.world.rank,
            self.world.size,
            self.engine.options.tp,
            [len(prompt.ids) for prompt in prompts],
            params.group_size,
            keeps_groups_whole,
            setup.settings.max_concurrent_episodes,
        )
        batches: list[list[EpisodeToPlay]] = []
        for index, samples in owned.items():
            episodes = [EpisodeToPlay(first_group + index, sample, prompts[index]) for sample in samples]
            batches += [episodes] if keeps_groups_whole else [[episode] for episode in episodes]

        scoring = Scoring(rewards, self.world, {first_group + index: prompts[index] for index in owned}, step)
        played: dict[int, dict[int, PlayedEpisode]] = defaultdict(dict)  # by group and sample

        def on_finished(episode: LiveEpisode, finished: EpisodeFinished) -> None:
            """Groups are scored while others still play."""
            of_group = played[episode.group]
            of_group[episode.sample] = played_episode(episode, finished, self.world.rank)
            if len(of_group) == len(owned[episode.group - first_group]):
                scoring.add([of_group[sample].to_score for sample in sorted(of_group)])

        scheduler = TurnScheduler(
            engine=self.engine,
            agents=agents,
            chat_format=self.chat_format,
            params=params,
            max_turns=setup.settings.max_turns,
            step=step,
            on_finished=on_finished,
        )
        is_stopped = scheduler.run(batches, most_open, self.should_stop)
        scores = scoring.finish(is_stopped, self.should_stop)
        self.reward_seconds += scoring.waited_seconds
        self.reward_timeouts += scoring.overruns
        rollouts: list[Rollout] = []
        for group, sample in sorted(scores):
            rollouts += played[group][sample].scored(scores[group, sample])
        return rollouts
