"""A record of what a GPU pays for only once: making an NCCL communicator, and compiling or tuning a kernel."""

from collections import defaultdict
from typing import NamedTuple


class FirstUse(NamedTuple):
    kind: str  # "communicator" or "kernel"
    name: str
    news: dict  # how it differs from the most similar earlier use of that name; empty if there was none


listeners = []  # each is called with every FirstUse
_variants = defaultdict(set)  # by kind and name


def note(kind, name, key):
    """`key` is a dict of all that the real library tells one variant from another by."""
    variant = frozenset(key.items())
    earlier = _variants[kind, name]
    if variant in earlier:
        return
    news = min((variant - other for other in earlier), key=len, default=())
    earlier.add(variant)
    for listener in listeners:
        listener(FirstUse(kind, name, dict(sorted(news))))
