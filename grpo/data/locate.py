"""A value of --data -> the records behind it: a file, a folder, a glob, or a data set on the Hugging Face hub."""

import glob
import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from grpo.data.readers import SUFFIXES, Records, numbered, records_of
from grpo.data.rows import ColumnChoice
from grpo.types import PYTHON_LABEL
from megatron_bridge.errors import UserError

_HUB = re.compile(r"(?P<path>[\w.-]+/[\w.-]+)(?::(?P<name>[\w.-]+))?(?:@(?P<split>\S+))?")
_SPLITS = {False: ("train",), True: ("validation", "val", "dev", "eval", "test")}  # by whether it is for evaluation
_NOT_DATA = ("dataset_info.json", "dataset_infos.json")


class LocatedData(NamedTuple):
    parts: Iterator[tuple[str, Records]]  # each file's name and records; nothing is read until they are
    version: str  # changes when the data does
    size: int  # bytes, roughly


def locate(value: str, for_evaluation: bool, columns: ColumnChoice, encoding: str | None) -> LocatedData:
    path = Path(value)
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return _data_set(value, for_evaluation, saved=True)
    if path.is_dir():
        files = _of_split(path, list(_data_files_in(path)), for_evaluation)
    elif path.exists():
        files = [path]
    else:
        files = [Path(name) for name in glob.glob(value, recursive=True) if Path(name).is_file()]
    if not files:
        if _HUB.fullmatch(value) and not path.exists() and path.suffix.lower() not in SUFFIXES:
            return _data_set(value, for_evaluation, saved=False)
        problem = f"has no file of a known format ({', '.join(SUFFIXES)})" if path.is_dir() else "does not exist"
        raise UserError(f"The data {value} {problem}. Give a file, a folder, a glob in quotes, or a hub data set.")
    stats = {file: file.stat() for file in sorted(files)}
    return LocatedData(
        ((str(file), records_of(file, columns, encoding)) for file in stats),
        repr([(str(file.resolve()), stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()]),
        sum(stat.st_size for stat in stats.values()),
    )


def _data_files_in(folder: Path) -> Iterator[Path]:
    for file in folder.rglob("*"):
        is_hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
        if file.suffix.lower() in SUFFIXES and file.name not in _NOT_DATA and not is_hidden:
            yield file


def _of_split(folder: Path, files: list[Path], for_evaluation: bool) -> list[Path]:
    """A folder with train.parquet and test.parquet must not be trained on whole."""

    def named(split: str) -> list[Path]:
        return [file for file in files if split in re.split(r"[^a-z]+", str(file.relative_to(folder)).lower())]

    for split in _SPLITS[for_evaluation]:
        if named(split):
            return named(split)
    others = set(itertools.chain.from_iterable(map(named, _SPLITS[not for_evaluation])))
    return [file for file in files if file not in others] or files


def locate_object(label: str, data: Any, for_evaluation: bool) -> LocatedData:
    """Rows that a script has passed: a list of dicts, or a data set of the `datasets` library."""
    if data is None:
        raise UserError(f"The data {label} was a Python object. Start this run from its script, or give --data.")
    if isinstance(data, list | tuple):
        return LocatedData(iter([(label, numbered(data))]), version="", size=0)
    name = label.removeprefix(PYTHON_LABEL)
    datasets = sys.modules.get("datasets")  # if the script has not imported it, this is none of its data sets
    if datasets and isinstance(data, datasets.Dataset | datasets.DatasetDict):
        return _rows_of_data_set(label, data, for_evaluation, name + "['{}']")
    raise UserError(f"{name} must be a path, a list of dicts or a datasets.Dataset, not a {type(data).__name__}.")


def _data_set(value: str, for_evaluation: bool, saved: bool) -> LocatedData:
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
    return _rows_of_data_set(value, found, for_evaluation, value + ("/{}" if saved else "@{}"))


def _rows_of_data_set(name: str, data_set: Any, for_evaluation: bool, naming_a_split: str) -> LocatedData:
    if isinstance(data_set, dict):
        splits = [split for split in _SPLITS[for_evaluation] if split in data_set] or list(data_set)
        if len(splits) > 1 and splits[0] not in _SPLITS[for_evaluation]:
            example = naming_a_split.replace("{}", splits[0])
            raise UserError(f"{name} has the splits {', '.join(data_set)}. Choose one, as in {example}.")
        data_set = data_set[splits[0]]
    if data_set.format["type"] in ("torch", "numpy", "pandas", "arrow"):
        data_set = data_set.with_format(None)
    return LocatedData(iter([(name, numbered(data_set))]), data_set._fingerprint, data_set.data.nbytes)
