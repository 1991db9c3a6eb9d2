"""A file of any supported format -> its records, each with its place for error messages."""

import codecs
import csv
import functools
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from grpo.data.rows import Columns
from megatron_bridge.errors import UserError

log = logging.getLogger(__name__)

MAX_ROW = 8 << 20  # characters in a text file, and bytes otherwise
HEADER_WITHIN = 30  # lines from the top of a table
DELIMITERS = ",;\t|"

Records = Iterator[tuple[str, Any]]  # "line 3" or "row 3", and the record


def too_large(file: Path | str, place: str) -> UserError:
    return UserError(f"{file}, {place}: the row is larger than the limit of {MAX_ROW >> 20} MiB. Remove or split it.")


def _encoding(file: Path) -> str:
    """By the byte order mark; else UTF-8 if all of the file is; else what Windows saves in Western Europe."""
    with file.open("rb") as stream:
        start = stream.read(4)
        if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            return "utf-32"
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        if 0 in start[:2]:
            return "utf-16-be" if start[0] == 0 else "utf-16-le"
    with file.open(encoding="utf-8", errors="surrogateescape") as stream:
        invalid = valid = None
        for number, line in enumerate(iter(functools.partial(stream.readline, MAX_ROW), ""), 1):
            if len(line) == MAX_ROW and file.suffix != ".json":
                raise too_large(file, f"line {number}")
            if not line.isascii():
                invalid = invalid or (re.search("[\udc80-\udcff]+", line) and (number, line))
                valid = valid or re.search("[^\0-\x7f\udc80-\udcff]", line)
    if not invalid:
        return "utf-8-sig"
    number, line = invalid
    # Western text has single accented letters. Runs of them are Cyrillic, Greek or an Asian encoding.
    if valid or re.search("[\udc80-\udcff]{4}", line):
        raise UserError(f"{file}, line {number}: this is not UTF-8. Save the file as UTF-8, or give its --encoding.")
    shown = line.encode(errors="surrogateescape").decode("cp1252", "replace").strip()
    log.warning("%s is not UTF-8, so it is read as Windows-1252 (see --encoding). Line %d: %.200s", file, number, shown)
    return "cp1252"


def _lines(file: Path, stream: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(functools.partial(stream.readline, MAX_ROW), ""), 1):
        if len(line) == MAX_ROW:
            raise too_large(file, f"line {number}")
        yield line


def _json_lines(file: Path, stream: TextIO, _: Columns) -> Records:
    for number, line in enumerate(_lines(file, stream), 1):
        if text := line.strip("\ufeff\x1a \t\n"):  # joined files have a byte order mark in the middle
            try:
                yield f"line {number}", json.loads(text)
            except (json.JSONDecodeError, RecursionError) as error:
                cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too deep"
                raise UserError(
                    f"{file}, line {number}: not valid JSON ({cause}). Each line must be one object."
                ) from error


def _json(file: Path, stream: TextIO, columns: Columns) -> Records:
    try:
        value = json.load(stream)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise UserError(f"{file}, line {error.lineno}: not valid JSON ({error.msg}). Mend it there.") from error
        stream.seek(0)  # JSON Lines, as `datasets` writes under this suffix
        yield from _json_lines(file, stream, columns)
        return
    if isinstance(value, dict):
        lists = [x for x in value.values() if isinstance(x, list)]
        value = lists[0] if len(lists) == 1 and not columns.is_header(value) else [value]  # {"data": [...]}
    yield from (
        (f"row {number}", record) for number, record in enumerate(value if isinstance(value, list) else [value], 1)
    )


def _table(file: Path, stream: TextIO, columns: Columns) -> Records:
    """The header is the first line that names a prompt column, and it shows the delimiter. Cells stay text."""
    csv.field_size_limit(MAX_ROW)
    lines = _lines(file, stream)
    top = list(itertools.islice(lines, HEADER_WITHIN))
    splits = [
        (i, d, next(csv.reader([line], delimiter=d, skipinitialspace=True), []))
        for i, line in enumerate(top)
        for d in DELIMITERS
    ]
    headers = [split for split in splits if columns.is_header(split[2])]
    if not headers:
        raise UserError(
            f"{file} has no header with a prompt column. Add a header, or name the column with --prompt-column."
        )
    # A title such as "Question" is a header of one column, so a wider one further down comes first.
    skipped, delimiter, header = min(
        headers, key=lambda split: (sum(map(bool, split[2])) < 2, split[0], -len(split[2]))
    )
    header = [name.strip() for name in header]
    if twice := [name for name in header if name and [x.lower() for x in header].count(name.lower()) > 1]:
        raise UserError(f"{file}, line {skipped + 1}: the column '{twice[0]}' is there twice. Rename one.")

    reader = csv.reader(
        itertools.chain(top[skipped + 1 :], lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    while True:
        place = f"line {skipped + 2 + reader.line_num}"
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            advice = "Put quotes around a cell that has quotes in it, and double those inside."
            raise UserError(f"{file}, {place}: the row can't be read ({error}). {advice}") from error
        if not any(cell.strip("\x1a") for cell in cells) or [c.lstrip("\ufeff") for c in cells] == header:
            continue
        if any(cells[len(header) :]) or any(header[len(cells) :]):
            advice = f"Put quotes around a cell that has {delimiter!r} in it, and give every row all its cells."
            raise UserError(f"{file}, {place}: the row has {len(cells)} cells and the header {len(header)}. {advice}")
        yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _parquet(file: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        records = (r for batch in pyarrow.parquet.ParquetFile(file).iter_batches(1024) for r in batch.to_pylist())
        yield from ((f"row {number}", record) for number, record in enumerate(records, 1))
    except pyarrow.ArrowException as error:
        raise UserError(f"{file} can't be read as Parquet ({error}). Copy or write it again.") from error


_TEXT: dict[str, Callable[[Path, TextIO, Columns], Records]] = {
    **dict.fromkeys((".jsonl", ".ndjson"), _json_lines),
    **dict.fromkeys((".csv", ".tsv"), _table),
    ".json": _json,
}
SUFFIXES = (*_TEXT, ".parquet")


def records_of(file: Path, columns: Columns, encoding: str | None) -> Records:
    suffix = file.suffix.lower()
    if suffix not in SUFFIXES:
        raise UserError(f"{file} is of no known format. Save it as one of: {', '.join(SUFFIXES)}.")
    try:
        if suffix == ".parquet":
            yield from _parquet(file)
        else:
            with file.open(encoding=encoding or _encoding(file)) as stream:
                yield from _TEXT[suffix](file, stream, columns)
    except (UnicodeError, LookupError) as error:
        raise UserError(f"{file} can't be decoded ({error}). Save it as UTF-8, or give its --encoding.") from error
    except OSError as error:
        raise UserError(f"The data file {file} can't be read ({error.strerror or error}). Check the path.") from error
