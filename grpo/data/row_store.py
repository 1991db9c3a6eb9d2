"""Rows by number. Large data is checked and converted once, into a file that a node's ranks share."""

import hashlib
import itertools
import json
import os
import pickle
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import pyarrow
from filelock import FileLock

from grpo.config.schema import DataSettings
from grpo.data.locate import LocatedData, locate, locate_object
from grpo.data.readers import MAX_ROW, too_large
from grpo.data.rows import ColumnChoice, Row
from grpo.types import PYTHON_LABEL
from megatron_bridge.atomic import replacing
from megatron_bridge.errors import UserError

IN_MEMORY = 4 << 20  # bytes of data that each rank may simply hold
CACHE_FORMAT = 2
ROWS_IN_A_BATCH = 1024

# Each column of any row, with the place of the first row that lacks it, or "" if none does.
MissingColumns = dict[str, str]


class RowSource(Protocol):
    name: str
    missing_columns: MissingColumns

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row: ...


class Arithmetic:
    """Every sum of two numbers from 10 to 49."""

    name = "builtin:arithmetic"
    pairs = tuple(itertools.product(range(10, 50), repeat=2))

    def __init__(self, columns: ColumnChoice) -> None:
        self.columns = columns
        self.missing_columns = {"answer": ""}
        try:
            self[0]
        except ValueError as error:
            raise UserError(f"{self.name}: {error}.") from error

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> Row:
        a, b = self.pairs[index]
        return self.columns.row({"prompt": f"What is {a} + {b}?", "answer": str(a + b)})


class ArrowRows:
    """An Arrow file, read in place. Each row is one pickled cell.

    Typed columns, as `datasets` makes them, would force one type on a column: an answer "007" beside an answer 7
    would be changed or refused, and a row that lacks a column would get a null.
    """

    def __init__(self, name: str, file: pyarrow.NativeFile) -> None:
        self.name = name
        reader = pyarrow.ipc.open_file(file)
        self.cells = reader.read_all().column("row")
        self.version = reader.schema.metadata[b"version"].decode()
        _, notes = reader.get_batch_with_custom_metadata(reader.num_record_batches - 1)
        self.missing_columns: MissingColumns = json.loads(notes[b"missing_columns"])

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, index: int) -> Row:
        return Row(*pickle.loads(self.cells[index].as_py()))


def open_rows(
    name: str, reading: DataSettings, for_evaluation: bool = False, python_data: Mapping[str, Any] | None = None
) -> RowSource:
    columns = ColumnChoice(reading.prompt_column, reading.answer_column, reading.prompt_template)
    if name == Arithmetic.name:
        return Arithmetic(columns)
    if name.startswith(PYTHON_LABEL):
        located = locate_object(name, (python_data or {}).get(name), for_evaluation)
    else:
        located = locate(name, for_evaluation, columns, reading.encoding)
    if located.size <= IN_MEMORY:
        memory = pyarrow.BufferOutputStream()
        _convert(name, located, columns, memory)
        return ArrowRows(name, pyarrow.BufferReader(memory.getvalue()))

    key = repr((CACHE_FORMAT, os.path.abspath(name), for_evaluation, columns, reading.encoding))
    file = _cache_folder() / hashlib.sha256(key.encode()).hexdigest()[:24]
    with FileLock(file.with_suffix(".lock")):  # the first rank converts, and the others wait
        if not file.exists() or ArrowRows(name, pyarrow.memory_map(str(file))).version != located.version:
            with replacing(file) as partial:
                _convert(name, located, columns, str(partial))
        return ArrowRows(name, pyarrow.memory_map(str(file)))


def _convert(name: str, located: LocatedData, columns: ColumnChoice, sink: Any) -> None:
    schema = pyarrow.schema({"row": pyarrow.large_binary()}, metadata={"version": located.version})
    missing_columns: MissingColumns = {}
    with pyarrow.ipc.new_file(sink, schema) as writer:
        for cells in itertools.batched(_cells(name, located, columns, missing_columns), ROWS_IN_A_BATCH):
            writer.write_batch(pyarrow.record_batch([cells], schema))
        notes = {"missing_columns": json.dumps(missing_columns)}  # known only now
        writer.write_batch(pyarrow.record_batch([[]], schema), custom_metadata=notes)


def _cells(name: str, located: LocatedData, columns: ColumnChoice, missing_columns: MissingColumns) -> Iterator[bytes]:
    """Checks each row, and fills in `missing_columns` on the way."""
    first_place = ""
    for file, records in located.parts:
        for place, record in records:
            try:
                row = columns.row(record)
                cell = pickle.dumps((row.prompt, row.columns))
            except (ValueError, TypeError, AttributeError, pickle.PicklingError) as error:
                raise UserError(f"{file}, {place}: {error}.") from error
            if len(cell) > MAX_ROW:
                raise too_large(file, place)
            if row.columns.keys() != missing_columns.keys():
                for column in row.columns:
                    missing_columns.setdefault(column, first_place)
                for column in missing_columns.keys() - row.columns.keys():
                    missing_columns[column] = missing_columns[column] or f"{file}, {place}"
            first_place = first_place or f"{file}, {place}"
            yield cell
    if not first_place:
        raise UserError(f"The data {name} has no rows.")


def _cache_folder() -> Path:
    """Local to the node and private to the user, since it holds pickles."""
    folder = Path(tempfile.gettempdir(), f"megatron-grpo-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise UserError(f"{folder} belongs to another user. Set TMPDIR to a folder of your own.")
    return folder
