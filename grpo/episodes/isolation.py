"""Finding the episode that crashes or freezes its process, by playing the lost episodes again in smaller sets.

Each set gets a new process. Episodes that were in their own code at the time (s) are the suspects, and are spread out:

    a b s1 c s2 d    ->    a b c d  |  s1  |  s2

An episode fails only if its process is lost while no other could be the cause. Every other loss splits the set, so an
episode is played a bounded number of times even if the suspects were the wrong ones.
"""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass

from grpo.episodes.episode_setup import EpisodeSetup
from grpo.episodes.episode_worker import EpisodeWorker
from grpo.episodes.open_episode import OpenEpisode


@dataclass(eq=False)
class Restart:
    """Episodes that are to be played again in one new process."""

    episodes: list[OpenEpisode]
    is_one_at_a_time: bool = False

    @property
    def is_paused(self) -> bool:
        return all(episode.is_paused for episode in self.episodes)


def plan_restarts(episodes: list[OpenEpisode], lost: EpisodeWorker, setup: EpisodeSetup) -> list[Restart]:
    """A group whose live environments a reward reads can't be split, so its episodes take turns instead."""
    by_unit = defaultdict(list)
    for episode in episodes:
        by_unit[episode.group if setup.environment_rewards else episode.number].append(episode)
    units = list(by_unit.values())
    if len(units) == 1:
        has_found_a_cause = lost.plays_one_at_a_time
        return [Restart(episodes, is_one_at_a_time=not has_found_a_cause)]

    suspects = [unit for unit in units if any(episode.is_suspect for episode in unit)] or units
    suspected = set(itertools.chain.from_iterable(suspects))
    units_per_set = math.ceil(len(suspects) / max(setup.settings.episode_workers, 2))
    sets = [list(itertools.chain.from_iterable(part)) for part in itertools.batched(suspects, units_per_set)]
    sets.append([episode for episode in episodes if episode not in suspected])
    return [Restart(of_set) for of_set in sets if of_set]
