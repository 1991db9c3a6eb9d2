"""Which sequences go into which micro-batch of which rank. This needs their lengths, and none of their tokens."""

import heapq
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from megatron_bridge.packing.sequence import SequenceShape

Bundle = Mapping[int, SequenceShape]  # sequences, by their ids, that must be in one micro-batch


@dataclass(frozen=True)
class Segment:
    """Sequences that are packed as one prefix tree, so that a prompt which they share goes through the model once."""

    sequence_ids: tuple[int, ...]
    rows: int  # at most: sequences that go on alike after their prompt share those rows too


MicroBatchPlan = list[Segment]
RankPlan = list[MicroBatchPlan]


def schedule(bundles: list[Bundle], ranks: int, row_budget: int, share_prefixes: bool) -> list[RankPlan]:
    """Each data-parallel rank's micro-batches: equally many, and balanced by rows.

    This is longest-processing-time-first scheduling: each segment, largest first, goes to the emptiest micro-batch.
    With segments of 9, 6, 5, 4 and 2 rows, two ranks and a budget of 10, one micro-batch a rank is too few. Two each
    give [9], [6], [5] and [4, 2]. Rank 0 then gets [9] and [5], and rank 1 gets [6] and [4, 2].

    Only a bundle that is larger than the budget makes a micro-batch that is.
    """
    total_rows = _rows(_segments(bundles, row_budget, share_prefixes))
    # A group is split where it would leave another rank without work.
    segments = _segments(bundles, min(row_budget, math.ceil(total_rows / ranks)), share_prefixes)
    segments.sort(key=lambda segment: -segment.rows)

    rows_within_budget = sum(min(segment.rows, row_budget) for segment in segments)
    per_rank = max(1, rows_within_budget // (ranks * row_budget))
    while (micro_batches := _fill(segments, ranks * per_rank, row_budget)) is None:
        per_rank += 1

    # Ranks wait for each other in every round under EP, so each round takes micro-batches of like size.
    micro_batches.sort(key=_rows, reverse=True)
    plans: list[RankPlan] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for of_round in itertools.batched(micro_batches, ranks):
        least_loaded_first = sorted(range(ranks), key=lambda rank: loads[rank])
        for rank, micro_batch in zip(least_loaded_first, of_round, strict=True):
            plans[rank].append(micro_batch)
            loads[rank] += _rows(micro_batch)
    return plans


def _rows(segments: list[Segment]) -> int:
    return sum(segment.rows for segment in segments)


def _segments(bundles: list[Bundle], row_limit: int, share_prefixes: bool) -> list[Segment]:
    """Join neighbouring bundles that share a prompt, or a history."""
    segments: list[Segment] = []
    prompts: set[int] = set()  # of the last segment
    for bundle in bundles:
        own_prompts = {shape.prompt_hash for shape in bundle.values()}
        alone = _new_rows(bundle, set(), None, share_prefixes)
        if segments:
            last = segments[-1]
            added = _new_rows(bundle, prompts, last.sequence_ids[-1], share_prefixes)
            if added < alone and last.rows + added <= row_limit:
                segments[-1] = Segment((*last.sequence_ids, *bundle), last.rows + added)
                prompts |= own_prompts
                continue
        segments.append(Segment(tuple(bundle), alone))
        prompts = own_prompts
    return segments


def _new_rows(bundle: Bundle, known_prompts: set[int], previous_id: int | None, share_prefixes: bool) -> int:
    known_prompts = set(known_prompts)
    rows = 0
    for sequence_id, shape in bundle.items():
        shared = 0
        if share_prefixes and shape.prompt_hash in known_prompts:
            shared = shape.prompt_tokens
        if share_prefixes and previous_id == sequence_id - 1:
            shared = max(shared, shape.shared_with_previous)
        rows += shape.tokens - 1 - shared
        known_prompts.add(shape.prompt_hash)
        previous_id = sequence_id
    return rows


def _fill(segments: list[Segment], count: int, row_budget: int) -> list[MicroBatchPlan] | None:
    """None if so many micro-batches are too few."""
    micro_batches: list[MicroBatchPlan] = [[] for _ in range(count)]
    emptiest = [(0, index) for index in range(count)]
    for segment in segments:
        rows, index = emptiest[0]
        if rows and rows + segment.rows > row_budget:
            return None
        micro_batches[index].append(segment)
        heapq.heapreplace(emptiest, (rows + segment.rows, index))
    return micro_batches
