"""Properties of the packer, and of how work is shared out."""

import math
from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from grpo.rollout.sampler import share_of
from megatron_bridge.packing import Sample, pack, schedule
from megatron_bridge.table import Box

shapes = st.lists(
    st.tuples(st.integers(1, 20), st.lists(st.integers(1, 20), min_size=1, max_size=5)), min_size=1, max_size=6
)


def samples_of(groups, alphabet=10_000):
    """0 is left for padding. With a small alphabet, completions begin alike."""
    rng = np.random.default_rng(0)
    prompts = [(rng.integers(1, 10_000, prompt), lengths) for prompt, lengths in groups]
    return [Sample(prompt, 1 + rng.integers(alphabet, size=n)) for prompt, lengths in prompts for n in lengths]


@given(
    shapes,
    st.sampled_from([1, 2, 10_000]),
    st.integers(1, 5),
    st.integers(1, 100),
    st.booleans(),
    st.sampled_from([1, 2, 3]),
    st.sampled_from([1, 2, 4]),
)
def test_each_token_is_predicted_once_from_exactly_its_past(groups, alphabet, ranks, budget, share, tp, cp):
    samples = samples_of(groups, alphabet)
    plan = schedule(samples, ranks, budget, share and cp == 1)
    assert len({len(batches) for batches in plan}) == 1 and len(plan) == ranks
    seen = {}
    for segments in (segments for batches in plan for segments in batches):
        assert sum(s.tokens for s in segments) <= budget or [len(s.samples) for s in segments] == [1]
        parts = [pack(samples, segments, tp, rank, cp) for rank in range(cp)]
        assert len({len(part.tokens) for part in parts}) == 1 and len(parts[0].tokens) % tp == 0 < len(parts[0].tokens)
        joined = np.concatenate([part.tokens for part in parts])
        places = [(i, at) for i in parts[0].samples for at in range(len(samples[i].completion))]
        for part in parts:
            keys = np.split(joined if part.key_rows is None else joined[part.key_rows], np.cumsum(part.span_keys)[:-1])
            # What each row attends to, under a causal mask that is aligned bottom-right.
            pasts = [
                k[: len(k) - n + i + 1].tolist() for k, n in zip(keys, part.span_queries, strict=True) for i in range(n)
            ]
            for row, target, slot in zip(part.rows, part.targets, part.slots, strict=True):
                assert places[slot] not in seen
                assert pasts[row][-1] == part.tokens[row] and part.positions[row] == len(pasts[row]) - 1
                seen[places[slot]] = [*pasts[row], target]
    assert seen == {
        (i, at): [*s.prompt, *s.completion[: at + 1]] for i, s in enumerate(samples) for at in range(len(s.completion))
    }


def test_ranks_get_like_numbers_of_tokens():
    rng = np.random.default_rng(0)
    samples = [Sample(np.full(50, group), np.ones(rng.integers(1, 2000), int)) for group in range(32) for _ in range(8)]
    loads = [sum(s.tokens for batch in batches for s in batch) for batches in schedule(samples, 8, 4096, True)]
    assert max(loads) < 1.05 * np.mean(loads)


def test_a_shared_prompt_is_packed_once():
    samples = samples_of([(500, [10] * 8)])
    ((segments,),) = schedule(samples, 1, 1024, True)
    assert len(pack(samples, segments).tokens) == 500 + 8 * 9


@given(st.lists(st.integers(1, 8), min_size=1, max_size=12))
def test_a_shared_beginning_is_packed_once(lengths):
    samples = samples_of([(3, lengths)], alphabet=2)
    ((segments,),) = schedule(samples, 1, 1024, True)
    beginnings = {tuple(s.completion[:n]) for s in samples for n in range(1, len(s.completion))}
    assert len(pack(samples, segments).tokens) == 3 + len(beginnings)


@given(st.integers(1, 9), st.lists(st.integers(1, 50), min_size=1, max_size=20), st.integers(1, 8))
def test_replicas_get_equal_shares_of_requests(replicas, lengths, samples):
    prompts = [SimpleNamespace(ids=[0] * length) for length in lengths]
    shares = [share_of(replica, replicas, prompts, samples) for replica in range(replicas)]
    assert sorted(pair for share in shares for pair in share) == [
        (p, s) for p in range(len(prompts)) for s in range(samples)
    ]
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.data())
def test_a_flat_range_becomes_rectangles(sizes, data):
    start = data.draw(st.integers(0, math.prod(sizes)))
    stop = data.draw(st.integers(start, math.prod(sizes)))
    whole = np.arange(7 ** len(sizes)).reshape([7] * len(sizes))
    box = Box("x", (2,) * len(sizes), tuple(sizes))
    parts = list(box.cover(start, stop))
    assert [x for part in parts for x in whole[part.slices].flat] == list(whole[box.slices].flat)[start:stop]
    assert len(parts) <= 2 * len(sizes) - 1
