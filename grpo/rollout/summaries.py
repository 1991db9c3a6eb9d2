"""What every rank learns of the rollouts that other ranks hold."""

import itertools

from grpo.types import Episode, Rollout, RolloutSummary
from megatron_bridge.packing.sequence import hash_of
from megatron_bridge.parallel.world import World


def all_gather_episodes(rollouts: list[Rollout], world: World) -> list[Episode]:
    """This rank's rollouts -> all ranks' episodes, in group order. Collective."""
    return episodes_of(world.all_gather_lists([summarize(rollout, world.rank) for rollout in rollouts]))


def summarize(rollout: Rollout, owner: int) -> RolloutSummary:
    return RolloutSummary(
        key=rollout.key,
        owner=owner,
        prompt_hash=hash_of(rollout.prompt_ids),
        prompt_tokens=len(rollout.prompt_ids),
        completion_tokens=len(rollout.completion_ids),
        loss_tokens=int(rollout.loss_mask.sum()),
        sampled_vocab=rollout.sampled_vocab,
        finish_reason=rollout.finish_reason,
        reward=rollout.reward,
        reward_parts=rollout.reward_parts,
        is_correct=rollout.is_correct,
        dropped=rollout.dropped,
        data_source=rollout.data_source,
    )


def episodes_of(summaries: list[RolloutSummary]) -> list[Episode]:
    episodes = []
    in_order = sorted(summaries, key=lambda summary: summary.key)
    for (group, sample), of_episode in itertools.groupby(in_order, lambda summary: summary.key[:2]):
        pieces = list(of_episode)
        episode = Episode(
            group=group,
            sample=sample,
            pieces=pieces,
            loss_tokens=sum(piece.loss_tokens for piece in pieces),
            reward=pieces[0].reward,
            is_trained_on=pieces[0].reward is not None and not pieces[0].dropped,
        )
        episodes.append(episode)
    return episodes
