"""The built-in rewards. They have TRL's form, like a user's own."""

import functools
import logging
import re
import threading
from collections.abc import Sequence
from typing import Any

Completion = str | list[dict[str, Any]]

# How GSM8K marks the final answer: "#### 72" in its data, and "A: 72" on a line of its own in its model solutions.
_FINAL = re.compile(r"(?:(?<!#)####|^A:)[ \t]*(\S.*?)\s*\Z", re.MULTILINE)
_OPERATION = re.compile(r"[\d)]\s*(?:[-+*/^\u00d7\u00f7]|\\(?:times|cdot|div))\s*[\d({]")


def text_of(completion: Completion) -> str:
    """What a completion says after its reasoning."""
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    return text.rpartition("</think>")[2]


def _time_limit() -> int | None:
    """math-verify's limit is a signal, which only the main thread can take."""
    return 5 if threading.current_thread() is threading.main_thread() else None


def _parse(text: str) -> list[Any]:
    from math_verify import parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    parsed: list[Any] = parse(text, parsing_timeout=_time_limit())
    return parsed


@functools.lru_cache(maxsize=256)
def _parse_answer(answer: str) -> list[Any]:
    marked = _FINAL.search(answer)
    answer = marked[1] if marked else answer.strip()
    if "$" in answer or "\\boxed" in answer or re.search(r"(?<!\S)[A-Za-z]{3,}(?!\S)", answer):
        return _parse(answer) or _parse(f"\\boxed{{{answer}}}")
    return _parse(f"\\boxed{{{answer}}}")  # bare LaTeX, or a number


def math_reward(completions: Sequence[Completion], answer: Sequence[Any], **columns: Any) -> list[float]:
    """1 where a completion's final answer is mathematically equal to `answer`, and otherwise 0.

    `answer` is a number, LaTeX, or a worked solution that ends in `#### 72` or `\\boxed{72}`.
    """
    from math_verify import verify

    rewards = []
    for completion, truth in zip(completions, answer, strict=True):
        expected = _parse_answer(f"{truth:.15f}".rstrip("0") + "0" if isinstance(truth, float) else str(truth))
        if truth is None or not expected:
            raise ValueError(f"No mathematical answer can be read from {truth!r}.")
        text = text_of(completion)
        marked = _FINAL.search(text)
        given = (_parse(marked[1]) if marked and "\\boxed" not in text else []) or _parse(text)
        # math-verify would do the sum itself, and so reward a completion that only repeats "36 + 11".
        undone = given and "\\boxed" not in text and _OPERATION.search(str(given[-1]).rpartition("=")[2])
        if undone and getattr(expected[0], "is_Integer", False):
            given = []
        rewards.append(float(verify(expected, given, timeout_seconds=_time_limit())))
    return rewards


BUILT_IN = {"math": math_reward}
