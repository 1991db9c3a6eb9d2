"""A value of --data -> the records behind it: a file, a folder, a glob, or a data set on the Hugging Face hub."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from grpo.data.readers import SUFFIXES, Records, records_of
from grpo.data.rows import Columns
from megatron_bridge.errors import UserError

_HUB = re.compile(r"(?P<path>[\w.-]+/[\w.-]+)(?::(?P<name>[\w.-]+))?(?:@(?P<split>\S+))?")
_SPLITS = {False: ("train",), True: ("validation", "val", "dev", "eval", "test")}  # by whether it is for evaluation
_NOT_DATA = ("dataset_info.json", "dataset_infos.json")


class Located(NamedTuple):
    parts: Iterator[tuple[str, Records]]  # each file's name and records; nothing is read until they are
    version: str  # changes when the data does
    size: int  # bytes, roughly


def locate(value: str, for_evaluation: bool, columns: Columns, encoding: str | None) -> Located:
    path = Path(value)
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return _data_set(value, for_evaluation, saved=True)
    if path.is_dir():
        inside = (f for f in path.rglob("*") if not any(part.startswith(".") for part in f.relative_to(path).parts))
        files = _of_split(
            path, [f for f in inside if f.suffix.lower() in SUFFIXES and f.name not in _NOT_DATA], for_evaluation
        )
    else:
        files = [path] if path.exists() else [Path(f) for f in glob.glob(value, recursive=True) if Path(f).is_file()]
    if not files:
        if _HUB.fullmatch(value) and not path.exists() and path.suffix.lower() not in SUFFIXES:
            return _data_set(value, for_evaluation, saved=False)
        problem = f"has no file of a known format ({', '.join(SUFFIXES)})" if path.is_dir() else "does not exist"
        raise UserError(f"The data {value} {problem}. Give a file, a folder, a glob in quotes, or a hub data set.")
    stats = {file: file.stat() for file in sorted(files)}
    return Located(
        ((str(file), records_of(file, columns, encoding)) for file in stats),
        repr([(str(file.resolve()), stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()]),
        sum(stat.st_size for stat in stats.values()),
    )


def _of_split(folder: Path, files: list[Path], for_evaluation: bool) -> list[Path]:
    """A folder with train.parquet and test.parquet must not be trained on whole."""

    def named(split: str) -> list[Path]:
        return [file for file in files if split in re.split(r"[^a-z]+", str(file.relative_to(folder)).lower())]

    for split in _SPLITS[for_evaluation]:
        if named(split):
            return named(split)
    others = {file for split in _SPLITS[not for_evaluation] for file in named(split)}
    return [file for file in files if file not in others] or files


def _data_set(value: str, for_evaluation: bool, saved: bool) -> Located:
    import datasets

    datasets.disable_progress_bars()
    hub = _HUB.fullmatch(value)
    try:
        found: Any = datasets.load_from_disk(value) if saved or not hub else datasets.load_dataset(**hub.groupdict())
    except Exception as error:  # the library's errors have no common base
        raise UserError(
            f"The data {value} is no file here, and could not be loaded as a data set ({str(error).strip()[:300]}). "
            "Check the path, or write OWNER/NAME[:CONFIG][@SPLIT]."
        ) from error
    if isinstance(found, dict):
        splits = [split for split in _SPLITS[for_evaluation] if split in found] or list(found)
        if len(splits) > 1 and splits[0] not in _SPLITS[for_evaluation]:
            raise UserError(
                f"{value} has the splits {', '.join(found)}. Choose one, as in {value}{'@/'[saved]}{splits[0]}."
            )
        found = found[splits[0]]
    records = ((f"row {number}", record) for number, record in enumerate(found, 1))
    return Located(iter([(value, records)]), found._fingerprint, found.data.nbytes)
