"""A value of --data -> rows."""

import json
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from grpo.data.rows import Row, row_of
from megatron_bridge.errors import UserError


class Rows(Protocol):
    name: str
    shared_columns: set[str]  # those that every row has

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row: ...


class Arithmetic:
    """Every sum of two numbers from 10 to 49."""

    name = "builtin:arithmetic"
    shared_columns = {"answer"}  # noqa: RUF012
    pairs: Sequence[tuple[int, int]] = [(a, b) for a in range(10, 50) for b in range(10, 50)]

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> Row:
        a, b = self.pairs[index]
        return Row(f"What is {a} + {b}?", {"answer": str(a + b)})


class JsonLines:
    """Every line is checked once, and only its offset is kept."""

    def __init__(self, name: str) -> None:
        self.name, self.offsets = name, array("q")
        shared = None
        try:
            with Path(name).open("rb") as file:
                offset = 0
                for number, line in enumerate(file, 1):
                    if line.strip():
                        try:
                            columns = row_of(json.loads(line)).columns.keys()
                        except ValueError as error:
                            raise UserError(f"{name}, line {number}: {error}. Mend or remove the line.") from error
                        shared = set(columns) if shared is None else shared & columns
                        self.offsets.append(offset)
                    offset += len(line)
        except OSError as error:
            raise UserError(f"The data file {name} can't be read ({error.strerror}). Check the path.") from error
        if shared is None:
            raise UserError(f"{name} has no rows.")
        self.shared_columns = shared

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, index: int) -> Row:
        with Path(self.name).open("rb") as file:
            file.seek(self.offsets[index])
            return row_of(json.loads(file.readline()))


def open_rows(name: str) -> Rows:
    return Arithmetic() if name == Arithmetic.name else JsonLines(name)
