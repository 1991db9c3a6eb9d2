"""The one error that is shown without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""


def did_you_mean(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the nearest known word, or nothing if none is near."""
    near = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean {prefix}{near[0]}?" if near else ""


def counted(count: int, noun: str) -> str:
    """Such as "1 rank" or "4 ranks"."""
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
