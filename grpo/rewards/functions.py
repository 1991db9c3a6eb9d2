"""Calling a reward function in TRL's form or verl's. This runs in a worker process."""

import inspect
import json
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

from grpo.data.rows import Row
from grpo.rewards.builtin import built_in
from grpo.rewards.final_answer import InThinking
from grpo.rewards.loading import RewardFile
from grpo.rewards.setup import RewardSetup
from grpo.types import LARGEST_REWARD, PYTHON_LABEL
from megatron_bridge.errors import UserError, did_you_mean

TRL_ARGUMENTS = {"prompts", "completions", "completion_ids", "trainer_state"}
VERL_ARGUMENTS = {"data_source", "solution_str", "ground_truth", "extra_info"}


@dataclass(frozen=True, kw_only=True)
class RewardRequest:
    """Completions of one prompt."""

    row: Row
    completions: list[str]
    completion_ids: list[list[int]]
    step: int
    starts_in_thinking: bool = False

    def only(self, places: list[int]) -> "RewardRequest":
        texts = [self.completions[place] for place in places]
        return replace(self, completions=texts, completion_ids=[self.completion_ids[place] for place in places])


class Outcome(NamedTuple):
    """What one reward made of one completion. With no numbers and no failure, it does not apply."""

    numbers: dict[str, float]  # "score", and any others
    info: dict[str, Any]  # what it returned beside numbers
    failure: str = ""

    @staticmethod
    def failed(why: str) -> "Outcome":
        return Outcome({}, {}, why)


class RewardSignature(NamedTuple):
    """What a rank must know of a function that only its worker has loaded."""

    is_verl: bool  # one call a completion, and not one a group
    is_async: bool
    needed_columns: list[str]


class RewardFunction:
    def __init__(self, spec: str, setup: RewardSetup) -> None:
        self.function = _load(spec, setup)
        self.parameters = inspect.signature(self.function).parameters
        self.takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters.values())
        self.is_verl = "solution_str" in self.parameters

    @property
    def signature(self) -> RewardSignature:
        offered = VERL_ARGUMENTS - {"ground_truth"} if self.is_verl else TRL_ARGUMENTS
        needed = []
        for name, parameter in self.parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if parameter.default is parameter.empty and not is_variadic and name not in offered:
                needed.append("answer" if self.is_verl and name == "ground_truth" else name)
        is_async = any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))
        return RewardSignature(self.is_verl, is_async, needed)

    def call(self, request: RewardRequest) -> Any:
        """What the function returns, which may have to be awaited. In verl's form, the request has one completion."""
        texts = request.completions
        if request.starts_in_thinking:
            texts = [InThinking(text) for text in texts]
        arguments = _verl_arguments(request.row, texts[0]) if self.is_verl else _trl_arguments(request, texts)
        wanted = set(self.parameters)
        if self.takes_any:
            wanted |= VERL_ARGUMENTS if self.is_verl else set(arguments)
        return self.function(**{name: value for name, value in arguments.items() if name in wanted})

    def outcomes(self, returned: Any, count: int) -> list[Outcome]:
        if self.is_verl:
            return [_outcome(returned)]
        if isinstance(returned, str | dict) or not hasattr(returned, "__len__") or len(returned) != count:
            raise TypeError(f"It must return a list with a value for each of {count} completions, not {returned!r:.80}")
        return [_outcome(result) for result in returned]


def _verl_arguments(row: Row, text: str) -> dict[str, Any]:
    arguments = {"data_source": None, "extra_info": {}, **row.columns}
    return arguments | {"ground_truth": row.columns.get("answer"), "solution_str": text}


def _trl_arguments(request: RewardRequest, texts: list[str]) -> dict[str, Any]:
    row = request.row
    arguments: dict[str, Any] = {name: [value] * len(texts) for name, value in row.columns.items()}
    arguments["prompts"] = [row.prompt] * len(texts)
    arguments["completions"] = texts
    if not isinstance(row.prompt, str):
        arguments["completions"] = [[{"role": "assistant", "content": text}] for text in texts]
    arguments["completion_ids"] = request.completion_ids
    arguments["trainer_state"] = SimpleNamespace(global_step=request.step - 1)
    return arguments


def _number(value: Any) -> float | None:
    if isinstance(value, str | bytes):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if abs(number) <= LARGEST_REWARD else None  # which NaN is not


def _as_json(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, default=str, allow_nan=False))
    except (TypeError, ValueError):
        return str(value)


def _outcome(result: Any) -> Outcome:
    if result is None:
        return Outcome({}, {})
    values = result if isinstance(result, dict) else {"score": result}
    outcome = Outcome({}, {})
    for name, value in values.items():
        number = _number(value)
        if number is not None:
            outcome.numbers[str(name)] = number
        elif name != "score":
            outcome.info[str(name)] = _as_json(value)
    if "score" in outcome.numbers:
        return outcome
    if values.get("score", 0) is None:
        return Outcome({}, outcome.info)
    problem = f"not a finite number of at most {LARGEST_REWARD:g}, nor a dict with one as 'score'"
    return Outcome({}, outcome.info, f"It returned {result!r:.80}: {problem}.")


def _load(spec: str, setup: RewardSetup) -> Callable[..., Any]:
    functions = built_in(setup.settings.format_pattern)
    if spec in setup.pickled_functions:
        functions[spec] = pickle.loads(setup.pickled_functions[spec])
    if spec in functions:
        return functions[spec]
    if spec.startswith(PYTHON_LABEL):
        raise UserError(f"The reward {spec} was a Python object. Start this run from its script, or give --reward.")
    if file := RewardFile.of(spec):
        return file.load()
    hint = did_you_mean(spec, functions)
    raise UserError(f"There is no reward '{spec}'.{hint} Use one of {', '.join(functions)}, or FILE.py:FUNCTION.")
