"""A file of any supported format -> its records, each with its place for error messages."""

import codecs
import csv
import functools
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from grpo.data.rows import ColumnChoice
from megatron_bridge.errors import UserError

log = logging.getLogger(__name__)

MAX_ROW = 8 << 20  # characters in a text file, and bytes otherwise
HEADER_WITHIN = 30  # lines from the top of a table
DELIMITERS = ",;\t|"

Records = Iterator[tuple[str, Any]]  # "line 3" or "row 3", and the record


def too_large(file: Path | str, place: str) -> UserError:
    return UserError(f"{file}, {place}: the row is larger than the limit of {MAX_ROW >> 20} MiB. Remove or split it.")


def numbered(records: Iterable[Any]) -> Records:
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


def _encoding(file: Path) -> str:
    """By the byte order mark; else UTF-8 if all of the file is; else what Windows saves in Western Europe.

    charset-normalizer, limited to these encodings, can't take this place. It reads a UTF-8 file with one stray byte,
    and an English one with a line in Windows-1251, as Windows-1252. Both must be refused, not trained on.
    """
    with file.open("rb") as stream:
        start = stream.read(4)
        if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            return "utf-32"
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        if 0 in start[:2]:
            return "utf-16-be" if start[0] == 0 else "utf-16-le"
    first_invalid = None
    has_valid_accents = False
    with file.open(encoding="utf-8", errors="surrogateescape") as stream:  # an invalid byte becomes a surrogate
        for number, line in enumerate(iter(functools.partial(stream.readline, MAX_ROW), ""), 1):
            if len(line) == MAX_ROW and file.suffix != ".json":
                raise too_large(file, f"line {number}")
            if line.isascii():
                continue
            if first_invalid is None and re.search("[\udc80-\udcff]", line):
                first_invalid = number, line
            if re.search("[^\0-\x7f\udc80-\udcff]", line):
                has_valid_accents = True
    if first_invalid is None:
        return "utf-8-sig"
    number, line = first_invalid
    # Western text has single accented letters. Runs of them are Cyrillic, Greek or an Asian encoding.
    if has_valid_accents or re.search("[\udc80-\udcff]{4}", line):
        raise UserError(f"{file}, line {number}: this is not UTF-8. Save the file as UTF-8, or give its --encoding.")
    shown = line.encode(errors="surrogateescape").decode("cp1252", "replace").strip()
    log.warning("%s is not UTF-8, so it is read as Windows-1252 (see --encoding). Line %d: %.200s", file, number, shown)
    return "cp1252"


def _lines(file: Path, stream: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(functools.partial(stream.readline, MAX_ROW), ""), 1):
        if len(line) == MAX_ROW:
            raise too_large(file, f"line {number}")
        yield line


def _json_lines(file: Path, stream: TextIO, _: ColumnChoice) -> Records:
    for number, line in enumerate(_lines(file, stream), 1):
        if text := line.strip("\ufeff\x1a \t\n"):  # joined files have a byte order mark in the middle
            try:
                yield f"line {number}", json.loads(text)
            except (json.JSONDecodeError, RecursionError) as error:
                cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too deep"
                raise UserError(
                    f"{file}, line {number}: not valid JSON ({cause}). Each line must be one object."
                ) from error


def _json(file: Path, stream: TextIO, columns: ColumnChoice) -> Records:
    try:
        value = json.load(stream)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise UserError(f"{file}, line {error.lineno}: not valid JSON ({error.msg}). Mend it there.") from error
        stream.seek(0)  # JSON Lines, as `datasets` writes under this suffix
        yield from _json_lines(file, stream, columns)
        return
    if isinstance(value, dict) and not columns.is_header(value):
        lists = [member for member in value.values() if isinstance(member, list)]
        if len(lists) == 1:  # {"data": [...]}
            value = lists[0]
    yield from numbered(value if isinstance(value, list) else [value])


class _Header(NamedTuple):
    line: int  # counted from 0
    delimiter: str
    names: list[str]


def _find_header(file: Path, top: list[str], columns: ColumnChoice) -> _Header:
    """The first line that names a prompt column. It also shows the delimiter."""
    found = []
    for (number, line), delimiter in itertools.product(enumerate(top), DELIMITERS):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        if columns.is_header(cells):
            found.append(_Header(number, delimiter, [cell.strip() for cell in cells]))
    if not found:
        raise UserError(
            f"{file} has no header with a prompt column. Add a header, or name the column with --prompt-column."
        )
    # A title such as "Question" is a header of one column, so a wider one further down comes first.
    wide = [header for header in found if sum(map(bool, header.names)) > 1]
    header = min(wide or found, key=lambda header: (header.line, -len(header.names)))
    lower_case = [name.lower() for name in header.names]
    for name in filter(None, header.names):
        if lower_case.count(name.lower()) > 1:
            raise UserError(f"{file}, line {header.line + 1}: the column '{name}' is there twice. Rename one.")
    return header


def _table(file: Path, stream: TextIO, columns: ColumnChoice) -> Records:
    """Cells stay text."""
    csv.field_size_limit(MAX_ROW)
    lines = _lines(file, stream)
    top = list(itertools.islice(lines, HEADER_WITHIN))
    skipped, delimiter, header = _find_header(file, top, columns)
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
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(1024)
        yield from numbered(itertools.chain.from_iterable(batch.to_pylist() for batch in batches))
    except pyarrow.ArrowException as error:
        raise UserError(f"{file} can't be read as Parquet ({error}). Copy or write it again.") from error


_TEXT: dict[str, Callable[[Path, TextIO, ColumnChoice], Records]] = {
    **dict.fromkeys((".jsonl", ".ndjson"), _json_lines),
    **dict.fromkeys((".csv", ".tsv"), _table),
    ".json": _json,
}
SUFFIXES = (*_TEXT, ".parquet")


def records_of(file: Path, columns: ColumnChoice, encoding: str | None) -> Records:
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
