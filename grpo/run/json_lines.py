"""Files with one JSON object for each step."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from megatron_bridge.atomic import replace_text


def read_lines(file: Path, up_to_step: int) -> list[dict[str, Any]]:
    """A kill may have cut the last line short."""
    if not file.exists():
        return []
    lines = file.read_bytes().splitlines(keepends=True)
    records = [json.loads(line) for line in lines if line.endswith(b"\n") and line.strip()]
    return [record for record in records if record["step"] <= up_to_step]


def write_lines(file: Path, records: Iterable[Mapping[str, Any]]) -> None:
    replace_text(file, "".join(json.dumps(record) + "\n" for record in records))
