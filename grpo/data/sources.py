"""Rows by number. Large data is checked and converted once, into a file that a node's ranks share."""

import hashlib
import io
import mmap
import os
import pickle
import tempfile
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, Protocol

from filelock import FileLock

from grpo.config import Data
from grpo.data.locate import Located, locate
from grpo.data.readers import MAX_ROW, too_large
from grpo.data.rows import Columns, Row
from megatron_bridge.errors import UserError

IN_MEMORY = 4 << 20  # bytes of data that each rank may simply hold
CACHE_FORMAT = 1

# Each column of the first row, with the place of the first row that lacks it, or "" if none does.
Gaps = dict[str, str]


class Rows(Protocol):
    name: str
    gaps: Gaps

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row: ...


class Arithmetic:
    """Every sum of two numbers from 10 to 49."""

    name = "builtin:arithmetic"
    pairs: Sequence[tuple[int, int]] = [(a, b) for a in range(10, 50) for b in range(10, 50)]

    def __init__(self, columns: Columns) -> None:
        self.columns, self.gaps = columns, {"answer": ""}
        try:
            self[0]
        except ValueError as error:
            raise UserError(f"{self.name}: {error}.") from error

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> Row:
        a, b = self.pairs[index]
        return self.columns.row({"prompt": f"What is {a} + {b}?", "answer": str(a + b)})


class Converted:
    """Pickled rows, their offsets, a pickled (version, count, gaps), and that pickle's length in 8 bytes."""

    def __init__(self, name: str, buffer: bytes | mmap.mmap) -> None:
        self.name, self.buffer = name, memoryview(buffer)
        end = len(buffer) - 8 - int.from_bytes(buffer[-8:], "little")
        self.version, count, self.gaps = pickle.loads(self.buffer[end:-8])
        self.offsets = self.buffer[end - 8 * (count + 1) : end].cast("q")

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Row:
        return Row(*pickle.loads(self.buffer[self.offsets[index] : self.offsets[index + 1]]))


def _convert(name: str, located: Located, columns: Columns, out: BinaryIO) -> None:
    offsets, gaps, first = array("q", [0]), Gaps(), ""
    for file, records in located.parts:
        for place, record in records:
            try:
                row = columns.row(record)
            except ValueError as error:
                raise UserError(f"{file}, {place}: {error}.") from error
            if not first:
                gaps, first = dict.fromkeys(row.columns, ""), f"{file}, {place}"
            if row.columns.keys() != gaps.keys():
                gaps = {key: gap or ("" if key in row.columns else f"{file}, {place}") for key, gap in gaps.items()}
                gaps = dict.fromkeys(row.columns, first) | gaps
            size = out.write(pickle.dumps((row.prompt, row.columns)))
            if size > MAX_ROW:
                raise too_large(file, place)
            offsets.append(offsets[-1] + size)
    if not first:
        raise UserError(f"The data {name} has no rows.")
    footer = pickle.dumps((located.version, len(offsets) - 1, gaps))
    out.write(offsets.tobytes() + footer + len(footer).to_bytes(8, "little"))


def _cache_folder() -> Path:
    """Local to the node and private to the user, since it holds pickles."""
    folder = Path(tempfile.gettempdir(), f"megatron-grpo-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise UserError(f"{folder} belongs to another user. Set TMPDIR to a folder of your own.")
    return folder


def _mapped(name: str, file: Path) -> Converted:
    with file.open("rb") as stream:
        return Converted(name, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))


def open_rows(name: str, data: Data, for_evaluation: bool = False) -> Rows:
    columns = Columns(data.prompt_column, data.answer_column, data.prompt_template)
    if name == Arithmetic.name:
        return Arithmetic(columns)
    located = locate(name, for_evaluation, columns, data.encoding)
    if located.size <= IN_MEMORY:
        _convert(name, located, columns, memory := io.BytesIO())
        return Converted(name, memory.getvalue())

    key = repr((CACHE_FORMAT, os.path.abspath(name), for_evaluation, columns, data.encoding))
    file = _cache_folder() / hashlib.sha256(key.encode()).hexdigest()[:24]
    with FileLock(file.with_suffix(".lock")):  # the first rank converts, and the others wait
        if not file.exists() or _mapped(name, file).version != located.version:
            with file.with_suffix(".partial").open("wb") as out:
                _convert(name, located, columns, out)
            file.with_suffix(".partial").replace(file)
        return _mapped(name, file)
