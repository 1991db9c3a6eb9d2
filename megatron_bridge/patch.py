"""A change to a library, as data, so that a test can tell when it is no longer needed."""

import pkgutil
from collections.abc import Iterable
from typing import Any, NamedTuple


class Patch(NamedTuple):
    owner: str  # a module or class, by its dotted name
    name: str
    value: Any
    why: str


def apply(patches: Iterable[Patch]) -> None:
    for patch in patches:
        owner = pkgutil.resolve_name(patch.owner)
        if not hasattr(owner, patch.name):
            raise ImportError(f"{patch.owner} has no {patch.name}. Install the pinned versions: make setup.")
        setattr(owner, patch.name, patch.value)
