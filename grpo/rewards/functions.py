"""Calling a reward function in TRL's form or verl's. This runs in a worker process."""

import functools
import inspect
import json
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

from grpo.data.messages import Messages
from grpo.data.rows import Row
from grpo.rewards.builtin import built_in
from grpo.rewards.final_answer import InThinking
from grpo.rewards.setup import RewardSetup
from grpo.types import LARGEST_REWARD, PYTHON_LABEL
from grpo.workers.loading import UserFile
from megatron_bridge.errors import UserError, did_you_mean

TRL_ARGUMENTS = {"prompts", "completions", "completion_ids", "trainer_state"}
ENVIRONMENTS = "environments"  # TRL's name for the live objects of --env
VERL_ARGUMENTS = {"data_source", "solution_str", "ground_truth", "extra_info"}


class Outcome(NamedTuple):
    """What one reward made of one completion. With no numbers and no failure, it does not apply."""

    numbers: dict[str, float]  # "score", and any others
    info: dict[str, Any]  # what it returned beside numbers
    failure: str = ""

    @staticmethod
    def failed(why: str) -> "Outcome":
        return Outcome({}, {}, why)


@dataclass(frozen=True, kw_only=True)
class RewardRequest:
    """Completions of one prompt. Each list has a value for each, or else is empty."""

    row: Row
    completions: list[str]  # of an episode, the last reply
    completion_ids: list[list[int]]
    step: int
    starts_in_thinking: bool = False
    messages: list[Messages] = field(default_factory=list)  # of an episode, all after the prompt
    episodes: list[int] = field(default_factory=list)  # their numbers, by which their environments are found
    own_outcomes: list[Outcome] = field(default_factory=list)  # what the agent or the environment gave

    def only(self, places: list[int]) -> "RewardRequest":
        lists: dict[str, Any] = {}
        for name, values in vars(self).items():
            if isinstance(values, list) and values:
                lists[name] = [values[place] for place in places]
        return replace(self, **lists)


class RewardSignature(NamedTuple):
    """What a rank must know of a function that only its worker has loaded."""

    is_verl: bool  # one call a completion, and not one a group
    is_async: bool
    needed_columns: list[str]
    reads_environments: bool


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
        code = _code_of(self.function)
        reads_keyword = self.takes_any and code is not None and _mentions(code, ENVIRONMENTS)
        return RewardSignature(self.is_verl, is_async, needed, ENVIRONMENTS in self.parameters or reads_keyword)

    def call(self, request: RewardRequest, environments: list[Any] | None = None) -> Any:
        """What the function returns, which may have to be awaited. In verl's form, the request has one completion."""
        texts = request.completions
        if request.starts_in_thinking:
            texts = [InThinking(text) for text in texts]
        arguments = _verl_arguments(request.row, texts[0]) if self.is_verl else _trl_arguments(request, texts)
        if environments is not None:
            arguments[ENVIRONMENTS] = environments
        wanted = set(self.parameters)
        if self.takes_any:
            wanted |= VERL_ARGUMENTS if self.is_verl else set(arguments)
        return self.function(**{name: value for name, value in arguments.items() if name in wanted})

    def outcomes(self, returned: Any, count: int) -> list[Outcome]:
        if self.is_verl:
            return [outcome_of(returned)]
        if isinstance(returned, str | dict) or not hasattr(returned, "__len__") or len(returned) != count:
            raise TypeError(f"It must return a list with a value for each of {count} completions, not {returned!r:.80}")
        return [outcome_of(result) for result in returned]


def _code_of(function: Callable[..., Any]) -> CodeType | None:
    if isinstance(function, functools.partial):
        return _code_of(function.func)
    function = inspect.unwrap(function)
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def _mentions(code: CodeType, text: str) -> bool:
    """As kwargs["environments"] does."""
    return any(_mentions(value, text) if isinstance(value, CodeType) else value == text for value in code.co_consts)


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
        for completion, messages in zip(arguments["completions"], request.messages, strict=False):
            completion[:] = [*messages[:-1], messages[-1] | completion[0]]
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


def outcome_of(result: Any) -> Outcome:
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
    if file := UserFile.of(spec):
        return file.load("reward")
    hint = did_you_mean(spec, functions)
    raise UserError(f"There is no reward '{spec}'.{hint} Use one of {', '.join(functions)}, or FILE.py:FUNCTION.")
