"""The built-in rewards. They have TRL's form, like a user's own."""

import functools
import logging
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

TextOrChat = str | list[dict[str, Any]]

# How GSM8K marks the final answer: "#### 72" in its data, and "A: 72" on a line of its own in its model solutions.
_FINAL = re.compile(r"(?:(?<!#)####|^A:)[ \t]*(\S.*?)\s*\Z", re.MULTILINE)
_MARKED = re.compile(r"<answer>(.*?)</answer>|\\boxed\{(?:\\text\{([^{}]*)\}|((?:[^{}]|\{[^{}]*\})*))\}", re.DOTALL)
_STATED = re.compile(r"(?i:answer|choice|option)(?: is|:)[\s:*(]*([A-Z])\b(?! (?:or|and) \(?[A-Z]\b)")
_ALONE = re.compile(
    r"\A[\s*(]*([A-Za-z])(?:[.):*]+(?:\s(?!.*\b[A-Z][.)]\s).*)?|\s*)\Z", re.DOTALL
)  # "B", "(b)", "B. Paris"
_OPERATION = re.compile(r"[\d)]\s*(?:[-+*/^\u00d7\u00f7]|\\(?:times|cdot|div))\s*[\d({]")


def _whole_text(completion: TextOrChat) -> str:
    text: str = completion if isinstance(completion, str) else completion[-1]["content"]
    return text


def text_of(completion: TextOrChat) -> str:
    """What a completion says after its reasoning."""
    return _whole_text(completion).rpartition("</think>")[2]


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


def _without_exponent(answer: Any) -> str:
    if isinstance(answer, float):
        return f"{answer:.15f}".rstrip("0") + "0"
    return str(answer)


def math_reward(completions: Sequence[TextOrChat], answer: Sequence[Any], **columns: Any) -> list[float]:
    """1 where a completion's final answer is mathematically equal to `answer`, and otherwise 0.

    `answer` is a number, LaTeX, or a worked solution that ends in `#### 72` or `\\boxed{72}`.
    """
    from math_verify import verify

    rewards = []
    for completion, truth in zip(completions, answer, strict=True):
        expected = _parse_answer(_without_exponent(truth))
        if truth is None or not expected:
            raise ValueError(f"No mathematical answer can be read from {truth!r}.")
        text = text_of(completion)
        marked = _FINAL.search(text)
        given = []
        if marked and "\\boxed" not in text:
            given = _parse(marked[1])
        given = given or _parse(text)
        # math-verify would do the sum itself, and so reward a completion that only repeats "36 + 11".
        undone = given and "\\boxed" not in text and _OPERATION.search(str(given[-1]).rpartition("=")[2])
        if undone and getattr(expected[0], "is_Integer", False):
            given = []
        rewards.append(float(verify(expected, given, timeout_seconds=_time_limit())))
    return rewards


def exact_reward(completions: Sequence[TextOrChat], answer: Sequence[Any], **columns: Any) -> list[float]:
    """1 where the completion, or its last <answer> or \\boxed{}, is the answer or one of a list of them.

    Case, spaces at the ends and a final full stop don't count.
    """

    def plain(text: Any) -> str:
        return " ".join(str(text).casefold().split()).removesuffix(".")

    rewards = []
    for completion, truth in zip(completions, answer, strict=True):
        accepted = truth if isinstance(truth, list) else [truth]
        rewards.append(float(plain(_marked(text_of(completion))) in map(plain, accepted)))
    return rewards


def _marked(text: str) -> str:
    found = _MARKED.findall(text)
    return "".join(found[-1]) if found else text


def choice_reward(completions: Sequence[TextOrChat], answer: Sequence[Any], **columns: Any) -> list[float]:
    """1 where the completion chooses the right letter. An answer that is an integer counts from 0 for A."""
    rewards = []
    for completion, truth in zip(completions, answer, strict=True):
        letter = str(truth).strip("(). ").upper()
        if type(truth) is int and 0 <= truth < 26:
            letter = chr(ord("A") + truth)
        if not re.fullmatch("[A-Z]", letter):
            raise ValueError(f"The answer must be a letter, or an integer from 0 for A, not {truth!r}.")
        text = _marked(text_of(completion))
        chosen = _STATED.findall(text) or _ALONE.findall(text)
        rewards.append(float(bool(chosen) and chosen[-1].upper() == letter))
    return rewards


def format_reward(completions: Sequence[TextOrChat], pattern: str) -> list[float]:
    """1 where the pattern is found. A dot matches line breaks too."""
    texts = map(_whole_text, completions)
    return [float(re.search(pattern, text, re.DOTALL) is not None) for text in texts]


def built_in(format_pattern: str) -> dict[str, Callable[..., list[float]]]:
    def formatted(completions: Sequence[TextOrChat]) -> list[float]:
        return format_reward(completions, format_pattern)

    return {"math": math_reward, "exact": exact_reward, "choice": choice_reward, "format": formatted}
