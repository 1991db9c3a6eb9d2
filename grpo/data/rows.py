"""One row of data -> a prompt, and the columns that rewards are given."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Messages = list[dict[str, Any]]

PROMPT_COLUMNS = ("prompt", "messages", "question", "problem", "input", "instruction", "query")
ANSWER_COLUMNS = ("answer", "ground_truth", "expected_answer", "solution", "output", "target")


@dataclass(frozen=True)
class Row:
    prompt: str | Messages
    columns: dict[str, Any]  # all the others; `answer` is among them if the row has one under any known name


def row_of(record: Any) -> Row:
    """Raises ValueError, with the cause, for a record that can't be used."""
    if not isinstance(record, Mapping):
        raise ValueError(
            f'each row must be an object such as {{"prompt": ..., "answer": ...}}, not {json.dumps(record)[:40]}'
        )
    name = next((name for name in PROMPT_COLUMNS if name in record), None)
    if name is None:
        raise ValueError(f"no prompt among the columns {', '.join(record)}; call it one of {', '.join(PROMPT_COLUMNS)}")
    prompt, columns = record[name], {key: value for key, value in record.items() if key != name}
    chat = (
        isinstance(prompt, list)
        and prompt
        and all(isinstance(m, dict) and {"role", "content"} <= m.keys() for m in prompt)
    )
    if not chat and not (isinstance(prompt, str) and prompt.strip()):
        raise ValueError(f"'{name}' must be text, or a list of messages with a role and a content")
    answer = next((columns[name] for name in ANSWER_COLUMNS if name in columns), None)
    return Row(prompt, columns if answer is None else {**columns, "answer": answer})
