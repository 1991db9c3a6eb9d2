"""Which rank samples what."""

from hypothesis import given
from hypothesis import strategies as st

from grpo.rollout.assignment import owned_samples


@given(st.integers(1, 9), st.integers(1, 3), st.lists(st.integers(1, 50), min_size=1, max_size=20), st.integers(1, 8))
def test_each_request_has_one_owner_and_replicas_get_equal_shares(replicas, tp, lengths, group_size):
    shares = [[] for _ in range(replicas)]
    for rank in range(replicas * tp):
        for prompt, samples in owned_samples(rank, replicas * tp, tp, lengths, group_size).items():
            shares[rank // tp] += [(prompt, sample) for sample in samples]
    expected = [(prompt, sample) for prompt in range(len(lengths)) for sample in range(group_size)]
    assert sorted(pair for share in shares for pair in share) == expected
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
