"""Which rank samples what. An episode has one owner, which plays it, scores it, and keeps its rollouts."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np


def share_of_replica(replica: int, replicas: int, prompt_lengths: list[int], group_size: int) -> list[tuple[int, int]]:
    """A replica's (prompt, sample) pairs. All replicas get equally many, and few groups are split.

    Groups are dealt out by prompt length, back and forth, so that the work of prefilling is even too.
    """
    by_length = sorted(range(len(prompt_lengths)), key=lambda prompt: prompt_lengths[prompt])
    lap = [*range(replicas), *reversed(range(replicas))]
    dealt = sorted(range(len(by_length)), key=lambda place: lap[place % len(lap)])
    total = len(dealt) * group_size
    share = []
    for number in range(replica * total // replicas, (replica + 1) * total // replicas):
        place, sample = divmod(number, group_size)
        share.append((by_length[dealt[place]], sample))
    return sorted(share)


def owned_samples(rank: int, ranks: int, tp: int, prompt_lengths: list[int], group_size: int) -> dict[int, list[int]]:
    """The samples that this rank owns, by prompt. A replica's `tp` ranks take its prompts in turn."""
    replica, peer = divmod(rank, tp)
    by_prompt = defaultdict(list)
    for prompt, sample in share_of_replica(replica, ranks // tp, prompt_lengths, group_size):
        by_prompt[prompt].append(sample)
    return {prompt: by_prompt[prompt] for prompt in list(by_prompt)[peer::tp]}


class Assignment(NamedTuple):
    samples: dict[int, list[int]]  # that a rank owns, by prompt
    most_open: int  # episodes that it may run at once


def assign(
    rank: int,
    ranks: int,
    tp: int,
    prompt_lengths: list[int],
    group_size: int,
    keeps_groups_whole: bool,
    most_open_in_all: int | None,
) -> Assignment:
    """The cap on episodes is divided among the ranks. If it is too low for each to have a place, fewer own episodes."""
    unit = group_size if keeps_groups_whole else 1  # so many episodes start together, on one rank
    places = ranks * len(prompt_lengths) * group_size if most_open_in_all is None else most_open_in_all // unit
    if places < ranks:
        prompts = range(rank, len(prompt_lengths), places) if rank < places else ()
        return Assignment({prompt: list(range(group_size)) for prompt in prompts}, most_open=unit)
    samples = owned_samples(rank, ranks, tp, prompt_lengths, group_size // unit)
    if keeps_groups_whole:
        samples = {prompt: list(range(group_size)) for prompt in samples}
    return Assignment(samples, most_open=unit * len(range(rank, places, ranks)))


def request_seed(seed: int, step: int, group: int, sample: int, turn: int = 0) -> int:
    """It does not depend on the layout. Evaluation is step 0, so that two evaluations differ only by the weights."""
    entropy = [seed, step, group, sample, turn] if turn else [seed, step, group, sample]
    return int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0]) >> 1
