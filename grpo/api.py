"""The Python interface. It leaves the process's signals, descriptors and exit code alone."""

import contextlib
import os
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo.config.schema import SECTION_OF, Settings
from grpo.config.yaml_files import given_values
from grpo.launch import GENERATION_KEYS, prepare_generation, prepare_training, with_default_model
from grpo.machine import Machine
from grpo.run.json_lines import read_lines
from grpo.run.monitor.console import Console
from grpo.run.process import Process
from grpo.types import PYTHON_LABEL, PythonObjects
from megatron_bridge.errors import UserError, did_you_mean


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    output: Path  # the run folder; the model is in its hf/
    step: int  # the last that was finished
    metrics: list[dict[str, Any]]  # the rows of metrics.jsonl


def train(**keywords: Any) -> TrainResult:
    """Train as `train.py` does. The keywords are its flags, as in `max_new_tokens=64`.

    `data` and `eval_data` also take a list of dicts or a `datasets.Dataset`, and `reward`, `tools`, `env` and `agent`
    take functions and classes. Under torchrun, every rank makes the same call. A mistake raises `UserError`.
    """
    values, objects = _values_and_objects(keywords, SECTION_OF.keys())
    with _as_a_guest() as process:
        machine = Machine.here()
        launch = prepare_training(Settings.of(with_default_model(values, machine)), machine, objects)

        from grpo.job import run_training  # only now, since it takes seconds to import megatron

        folder, step = run_training(launch, process)
    return TrainResult(output=folder.path.absolute(), step=step, metrics=read_lines(folder.metrics, step))


def generate(
    *, rows: int | None = None, output: str | os.PathLike[str] | None = None, **keywords: Any
) -> list[dict[str, Any]]:
    """Sample and score as `generate.py` does, and return the rollout records on every rank.

    `rows` uses only the first so many. With `output`, the records are also written to that file.
    """
    values, objects = _values_and_objects(keywords, GENERATION_KEYS)
    file = Path(output) if output else None
    with _as_a_guest() as process:
        launch = prepare_generation(Settings.of(values), Machine.here(), objects, rows, file)

        from grpo.generation import run_generation

        return run_generation(launch, process, keeps_records=True)


@contextlib.contextmanager
def _as_a_guest() -> Iterator[Process]:
    """The ranks and vLLM tell each other things through environment variables, which must not outlive the call."""
    environment = dict(os.environ)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    console = Console(sys.stdout, copies_to_stderr=False)
    try:
        yield Process(console)
    finally:
        console.detach()
        os.environ.clear()
        os.environ.update(environment)


def _values_and_objects(keywords: dict[str, Any], known: Collection[str]) -> tuple[dict[str, Any], PythonObjects]:
    """Settings are plain values, which config.yaml can hold. So each Python object is replaced by a label."""
    for key in keywords:
        if key not in known and key not in ("config", "recipe"):
            raise UserError(f"Unknown keyword '{key}'.{did_you_mean(key, known)} The keywords are the flags' names.")
    rewards: dict[str, Callable[..., Any]] = {}
    episodes: dict[str, Callable[..., Any]] = {}
    data: dict[str, Any] = {}

    def code_label(code: Any, labelled: dict[str, Callable[..., Any]]) -> Any:
        if not callable(code):
            return _as_text(code)
        name = getattr(code, "__name__", type(code).__name__).strip("<>")
        label = f"{PYTHON_LABEL}{len(labelled) + 1}:{name}"
        labelled[label] = code
        return label

    def data_label(name: str, rows: Any) -> str:
        if isinstance(rows, str | os.PathLike):
            return os.fspath(rows)
        data[PYTHON_LABEL + name] = rows
        return PYTHON_LABEL + name

    values = {key: _as_text(value) for key, value in keywords.items()}
    if "reward" in keywords:
        values["reward"] = [code_label(reward, rewards) for reward in _as_list(keywords["reward"])]
    if keywords.get("tools") is not None:
        values["tools"] = [code_label(tool, episodes) for tool in _as_list(keywords["tools"])]
    for key in keywords.keys() & {"env", "agent"}:
        values[key] = code_label(keywords[key], episodes)
    if "data" in keywords:
        values["data"] = data_label("data", keywords["data"])
    held_out = keywords.get("eval_data")
    if type(held_out) is dict:
        values["eval_data"] = [f"{name}={data_label(f'eval_data/{name}', rows)}" for name, rows in held_out.items()]
    elif held_out is not None and all(isinstance(item, str | os.PathLike) for item in _as_list(held_out)):
        values["eval_data"] = [os.fspath(item) for item in _as_list(held_out)]
    elif held_out is not None:
        values["eval_data"] = f"held_out={data_label('eval_data', held_out)}"
    given = {key: value for key, value in given_values(values).items() if key in known}
    return given, PythonObjects(rewards=rewards, data=data, episodes=episodes)


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
