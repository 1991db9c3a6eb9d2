"""Samples -> packed micro-batches, equally many on each data-parallel rank and balanced by tokens."""

import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.integer]


class Sample(NamedTuple):
    prompt: Ids
    completion: Ids
    routes: Ids | None = None  # [completion - 1, expert layers, top k]: the experts to use for completion tokens


@dataclass(frozen=True)
class Segment:
    """One prompt and some of its completions. The prompt goes through the model once."""

    samples: tuple[int, ...]
    tokens: int  # at most: completions that begin alike share those tokens too


@dataclass(frozen=True)
class MicroBatch:
    """One rank's rows of a packed micro-batch. Under CP, it holds a part of every sequence."""

    samples: list[int]  # whose completions these are, in order
    tokens: Ids  # [rows]
    positions: Ids  # [rows]
    sequences: list[int]  # the padded length of each whole sequence; recurrent state restarts at each
    # Attention runs in spans: consecutive rows, which see a list of keys that ends with their own.
    span_queries: list[int]
    span_keys: list[int]
    key_rows: Ids | None  # [sum(span_keys)] into all CP ranks' rows, joined; None if that is just the rows in order
    # The hidden state of rows[i] predicts targets[i], which is completion token slots[i] of this micro-batch.
    rows: Ids
    targets: Ids
    slots: Ids
    completion_tokens: int  # on all CP ranks together
    routes: Ids | None  # [rows, expert layers, top k]; -1 where the router chooses


def schedule(samples: Sequence[Sample], ranks: int, budget: int, share_prompts: bool) -> list[list[list[Segment]]]:
    """For each rank, its micro-batches, each of at most `budget` tokens unless one sample is longer."""

    def runs(limit: int) -> list[Segment]:
        segments: list[Segment] = []
        for i, sample in enumerate(samples):
            # The last token is only a target, so it never enters the model.
            tail = len(sample.completion) - 1
            shares = share_prompts and i > 0 and np.array_equal(sample.prompt, samples[i - 1].prompt)
            if shares and segments[-1].tokens + tail <= limit:
                segments[-1] = Segment((*segments[-1].samples, i), segments[-1].tokens + tail)
            else:
                segments.append(Segment((i,), len(sample.prompt) + tail))
        return segments

    def size(batch: list[Segment]) -> int:
        return sum(segment.tokens for segment in batch)

    total = size(runs(budget))
    segments = sorted(runs(min(budget, math.ceil(total / ranks))), key=lambda segment: -segment.tokens)
    for per_rank in itertools.count(max(1, sum(min(s.tokens, budget) for s in segments) // (ranks * budget))):
        batches: list[list[Segment]] = [[] for _ in range(ranks * per_rank)]
        emptiest = [(0, i) for i in range(len(batches))]
        for segment in segments:
            tokens, i = emptiest[0]
            batches[i].append(segment)
            heapq.heapreplace(emptiest, (tokens + segment.tokens, i))
        if all(size(batch) <= budget or len(batch) == 1 for batch in batches):
            break

    # Ranks wait for each other in every round under EP, so each round takes batches of like size.
    batches.sort(key=size, reverse=True)
    plan: list[list[list[Segment]]] = [[] for _ in range(ranks)]
    for round_ in itertools.batched(batches, ranks):
        for mine, batch in zip(sorted(plan, key=lambda mine: sum(map(size, mine))), round_, strict=True):
            mine.append(batch)
    return plan


class Branch(NamedTuple):
    """A completion in its segment's tree, and how much of it the one before has done."""

    sample: int
    shared_rows: int
    shared_targets: int


def branches(samples: Sequence[Sample], segment: Segment) -> list[Branch]:
    """Sorted, so that no earlier completion has more in common with one than its neighbour has."""
    order = sorted(segment.samples, key=lambda i: samples[i].completion.tobytes())
    found = [Branch(order[0], 0, 0)]
    for before, i in itertools.pairwise(order):
        (_, a, a_routes), (_, b, b_routes) = samples[before], samples[i]
        length = min(len(a), len(b))
        same = a[:length] == b[:length]
        if a_routes is not None and b_routes is not None:  # a token that goes to other experts is another row
            same[:-1] &= (a_routes[: length - 1] == b_routes[: length - 1]).all(axis=(1, 2))
        common = int(np.append(same, False).argmin()) if (a_routes is None) == (b_routes is None) else 0
        found.append(Branch(i, min(common, length - 1), common))
    return found


class _Run(NamedTuple):
    """Consecutive tokens: a sequence, or the rest of one whose beginning stands earlier."""

    start: int
    length: int
    prefix: Ids  # the rows of that beginning


def pack(
    samples: Sequence[Sample], segments: Sequence[Segment], multiple: int = 1, cp_rank: int = 0, cp: int = 1
) -> MicroBatch:
    """Lay segments out as rows, padded so that each CP rank has a `multiple` of them (and never none)."""
    chunks = 2 * cp if cp > 1 else 1
    tokens: list[Ids] = []
    runs: list[_Run] = []
    order, rows, routed = [], [], []
    total, nothing = 0, np.zeros(0, np.int64)

    def add(ids: Ids, prefix: Ids = nothing) -> None:
        nonlocal total
        if len(ids):
            tokens.append(np.pad(ids, (0, -len(ids) % chunks)))
            runs.append(_Run(total, len(tokens[-1]), prefix))
            total += len(tokens[-1])

    for segment in segments:
        prompt = samples[segment.samples[0]].prompt
        path = total + np.arange(len(prompt))  # the rows of the latest sequence
        for n, (i, shared, _) in enumerate(branches(samples, segment)):
            _, completion, chosen = samples[i]
            path, rest = path[: len(prompt) + shared], completion[shared:-1]
            if n == 0:
                start = total + len(prompt)
                add(np.concatenate([prompt, rest]))
            else:
                assert cp == 1, "prompts are not shared under context parallelism"
                start = total
                add(rest, path)
            path = np.r_[path, start : start + len(rest)]
            order.append(i)
            rows.append(path[len(prompt) - 1 :])
            if chosen is not None:
                routed.append((start, chosen[shared:]))
    whole = math.lcm(chunks, multiple * cp)
    add(np.zeros(-total % whole if total else whole, np.int64))

    # CP rank r takes chunks r and 2 cp - 1 - r of each sequence, which evens out causal attention's work.
    def spans(rank: int) -> list[tuple[_Run, int, int]]:
        mine = (rank, chunks - 1 - rank) if cp > 1 else (0,)
        return [(run, i * run.length // chunks, (i + 1) * run.length // chunks) for run in runs for i in mine]

    held = [np.concatenate([run.start + np.arange(a, b) for run, a, b in spans(rank)]) for rank in range(cp)]
    joined_row = np.argsort(np.concatenate(held))  # of each token, once all CP ranks' rows are joined
    keys = [np.r_[run.prefix, run.start : run.start + b] for run, _, b in spans(cp_rank)]
    key_rows = joined_row[np.concatenate(keys)]

    owner, local_rows = np.divmod(joined_row[np.concatenate([*rows, nothing])], total // cp)
    slots = np.flatnonzero(owner == cp_rank)

    routes = None
    for start, chosen in routed:
        routes = np.full((total, *chosen.shape[1:]), -1, np.int16) if routes is None else routes
        routes[start : start + len(chosen)] = chosen

    return MicroBatch(
        samples=order,
        tokens=np.concatenate(tokens)[held[cp_rank]],
        positions=np.concatenate([len(run.prefix) + np.arange(run.length) for run in runs])[held[cp_rank]],
        sequences=[run.length for run in runs],
        span_queries=[b - a for _, a, b in spans(cp_rank)],
        span_keys=[len(span) for span in keys],
        key_rows=None if cp == 1 and len(key_rows) == total else key_rows,
        rows=local_rows[slots],
        targets=np.concatenate([samples[i].completion for i in order] + [nothing])[slots],
        slots=slots,
        completion_tokens=len(owner),
        routes=None if routes is None else routes[held[cp_rank]],
    )
