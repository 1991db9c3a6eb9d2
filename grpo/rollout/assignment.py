"""Which rank samples what. A request has one owner, which submits it, scores it, and keeps its rollout."""

from collections import defaultdict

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


def request_seed(seed: int, step: int, group: int, sample: int) -> int:
    """It does not depend on the layout. Evaluation is step 0, so that two evaluations differ only by the weights."""
    return int(np.random.SeedSequence([seed, step, group, sample]).generate_state(1, np.uint64)[0]) >> 1
