"""One record of data -> a prompt, and the columns that rewards are given."""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from megatron_bridge.errors import did_you_mean

Messages = list[dict[str, Any]]

# The names that verl, TRL, NeMo RL and GSM8K use. Of the answers, the first that is there counts.
PROMPT_COLUMNS = ("prompt", "messages", "question", "problem", "input", "instruction", "query")
ANSWER_COLUMNS = ("answer", "ground_truth", "expected_answer", "final_answer", "solution", "output", "target")

# {column}, unless it is the argument of a LaTeX command: "\boxed{answer}" must not give the answer away.
_PLACEHOLDER = re.compile(r"\\[A-Za-z]+(?:\{\w*\})+|\{([A-Za-z_]\w*)\}")
_CHAT_IN_A_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


class Row(NamedTuple):
    prompt: str | Messages
    columns: dict[str, Any]  # the others, under their own names and in lower case; `answer` if one was found


@dataclass(frozen=True)
class ColumnChoice:
    """How to read a record. Names match whatever their case."""

    prompt: str | None = None
    answer: str | None = None
    template: str | None = None

    @property
    def placeholders(self) -> set[str]:
        return {name.lower() for name in _PLACEHOLDER.findall(self.template or "") if name}

    def is_header(self, cells: Iterable[str]) -> bool:
        wanted = {self.prompt.lower()} if self.prompt else {*PROMPT_COLUMNS, *self.placeholders}
        return any(cell.strip().lower() in wanted for cell in cells)

    def row(self, record: Any) -> Row:
        """Raises ValueError, with the cause and the fix, for a record that can't be used."""
        if not isinstance(record, dict):
            raise ValueError(f'a row must be an object such as {{"prompt": ..., "answer": ...}}, not {record!r:.40}')
        aliases = _aliases(tuple(record))
        columns = {alias: record[key] for key, alias in aliases} | record
        name = self._prompt_column(columns)
        prompt = _checked_prompt(name, columns[name]) if name else ""
        answer = self._answer(columns)
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":  # a worked example, as NeMo RL stores it
            reply = prompt.pop()
            if answer is None:
                answer = reply["content"]
        if self.template is not None:
            prompt = self._filled(prompt, columns)
        columns.pop(name or "", None)
        for key, alias in aliases:
            if alias == name:
                del columns[key]
        if answer is None:
            columns.pop("answer", None)
        else:
            columns["answer"] = answer
        return Row(prompt, columns)

    def _prompt_column(self, columns: Mapping[str, Any]) -> str | None:
        if self.prompt:
            return _named("--prompt-column", self.prompt, columns)
        if "prompt" in columns:
            return "prompt"
        if self.template is not None and "prompt" not in self.placeholders:
            return None
        found = [name for name in PROMPT_COLUMNS if name in columns]
        filled = [name for name in found if columns[name]] or found[:1]
        if len(filled) == 1 or "messages" in filled:
            return filled[0]
        if filled:
            problem = f"both '{filled[0]}' and '{filled[1]}' could be"
        else:
            problem = f"none of {', '.join(columns)} is known as"
        raise ValueError(f"{problem} the prompt. Name it with --prompt-column, or join columns with --prompt-template")

    def _answer(self, columns: Mapping[str, Any]) -> Any:
        if self.answer:
            answer = columns[_named("--answer-column", self.answer, columns)]
        elif isinstance(verl := columns.get("reward_model"), dict):
            answer = verl.get("ground_truth")
        else:
            answer = columns.get(next(filter(columns.__contains__, ANSWER_COLUMNS), "answer"))
        is_nan = answer != answer
        is_blank = isinstance(answer, str) and not answer.strip()
        return None if is_nan or is_blank else answer

    def _filled(self, prompt: str | Messages, columns: Mapping[str, Any]) -> str | Messages:
        """In a chat, the template wraps the last message."""
        values = {**columns, "prompt": prompt if isinstance(prompt, str) else prompt[-1]["content"]}

        def value(match: re.Match[str]) -> str:
            if not match[1]:  # LaTeX
                return match[0]
            found = values[_named("--prompt-template", match[1], values)]
            if found is None:
                raise ValueError(f"'{match[1]}' is empty, and --prompt-template uses it")
            return str(found)

        text = _PLACEHOLDER.sub(value, self.template or "")
        return text if isinstance(prompt, str) else [*prompt[:-1], prompt[-1] | {"content": text}]


@functools.lru_cache(maxsize=64)
def _aliases(keys: tuple[str, ...]) -> list[tuple[str, str]]:
    """The keys that are not in lower case, each with the one that is. Cached, since this runs for every row."""
    return [(key, key.strip().lower()) for key in keys if key != key.strip().lower()]


def _named(flag: str, name: str, columns: Mapping[str, Any]) -> str:
    if name.lower() not in columns:
        problem = f"{flag} names '{name}', and the columns are {', '.join(columns)}"
        if hint := did_you_mean(name, columns):
            problem += "." + hint.removesuffix("?")
        raise ValueError(problem)
    return name.lower()


def _checked_prompt(name: str, prompt: Any) -> str | Messages:
    if isinstance(prompt, str) and prompt.strip():
        if _CHAT_IN_A_CELL.match(prompt):
            try:
                return _checked_prompt(name, json.loads(prompt))
            except json.JSONDecodeError as error:
                raise ValueError(f"'{name}' looks like a list of messages, but is not JSON. Save it as JSON") from error
        return prompt
    is_chat = isinstance(prompt, list) and all(map(_is_message, prompt))
    if is_chat and any(message["role"] != "assistant" for message in prompt):
        return [{"content": "", **_without_nulls(message)} for message in prompt]
    raise ValueError(f"'{name}' must be text, or a list of messages with a role and text content, not {prompt!r:.40}")


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict) or not value.get("role") or "content" not in value:
        return False
    return isinstance(value["content"], str | None)


def _without_nulls(message: dict[str, Any]) -> dict[str, Any]:
    """Parquet gives every message the keys that any has."""
    return {key: value for key, value in message.items() if value is not None}
