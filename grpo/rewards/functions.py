"""Loading a reward function, and calling it in TRL's form or verl's. This runs in a worker process."""

import asyncio
import importlib.util
import inspect
import math
import pickle
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from grpo.data.rows import Row
from grpo.rewards.builtin import built_in
from grpo.rewards.setup import RewardSetup
from grpo.types import PYTHON_LABEL
from megatron_bridge.errors import UserError, did_you_mean

TRL_ARGUMENTS = {"prompts", "completions", "completion_ids", "trainer_state"}
VERL_ARGUMENTS = {"data_source", "solution_str", "ground_truth", "extra_info"}


@dataclass(frozen=True)
class RewardRequest:
    """Some completions of one prompt."""

    row: Row
    completions: list[str]
    completion_ids: list[list[int]]
    step: int

    def only(self, index: int) -> "RewardRequest":
        return RewardRequest(self.row, [self.completions[index]], [self.completion_ids[index]], self.step)


# For one completion: "score" and any other numbers; None if the reward does not apply; or text that says what failed.
Outcome = dict[str, float] | str | None


class RewardFunction:
    def __init__(self, spec: str, setup: RewardSetup) -> None:
        self.spec = spec
        self.function: Callable[..., Any]
        if spec in setup.pickled_functions:
            self.function = pickle.loads(setup.pickled_functions[spec])
        else:
            self.function = built_in(setup.settings.format_pattern).get(spec) or _load(spec)
        self.parameters = inspect.signature(self.function).parameters
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in self.parameters.values())
        self.is_verl = "solution_str" in self.parameters
        self.loop = asyncio.new_event_loop()  # one for all calls: async clients stay bound to their first

    def check(self, data: str, missing_columns: Mapping[str, str]) -> None:
        """Refuse a function that needs an argument that this data can't supply."""
        offered = VERL_ARGUMENTS - {"ground_truth"} if self.is_verl else TRL_ARGUMENTS
        for name, parameter in self.parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if parameter.default is not parameter.empty or is_variadic or name in offered:
                continue
            column = "answer" if self.is_verl and name == "ground_truth" else name
            if column not in missing_columns:
                fix = "Add that column, or see docs/rewards.md"
                if column == "answer":
                    fix = "Name it with --answer-column"
                known = ", ".join(missing_columns) or "none"
                raise UserError(
                    f"The reward {self.spec} needs '{name}', and {data} has only the columns: {known}. {fix}."
                )
            if missing_columns[column]:
                raise UserError(
                    f"{missing_columns[column]}: there is no {column}, and the reward {self.spec} needs it. Fill it in."
                )

    def __call__(self, request: RewardRequest) -> list[Outcome]:
        if self.is_verl:
            return [_outcome(result) for result in self._call_as_verl_does(request)]
        return [_outcome(result) for result in self._call_as_trl_does(request)]

    def _call_as_verl_does(self, request: RewardRequest) -> list[Any]:
        """Once for each completion."""
        columns = request.row.columns
        arguments = {"data_source": None, "extra_info": {}, **columns, "ground_truth": columns.get("answer")}
        results = [self._call(arguments | {"solution_str": text}) for text in request.completions]
        if any(inspect.isawaitable(result) for result in results):
            return self.loop.run_until_complete(_all(results))
        return results

    def _call_as_trl_does(self, request: RewardRequest) -> Any:
        """Once, with a list for each argument."""
        row = request.row
        count = len(request.completions)
        completions: list[Any] = request.completions
        if not isinstance(row.prompt, str):
            completions = [[{"role": "assistant", "content": text}] for text in completions]
        arguments: dict[str, Any] = {name: [value] * count for name, value in row.columns.items()}
        arguments["prompts"] = [row.prompt] * count
        arguments["completions"] = completions
        arguments["completion_ids"] = request.completion_ids
        arguments["trainer_state"] = SimpleNamespace(global_step=request.step - 1)
        results = self._call(arguments)
        if inspect.isawaitable(results):
            results = self.loop.run_until_complete(results)
        if isinstance(results, str | dict) or not hasattr(results, "__len__") or len(results) != count:
            raise TypeError(f"It must return a list with a value for each of {count} completions, not {results!r:.80}")
        return results

    def _call(self, arguments: dict[str, Any]) -> Any:
        wanted = set(self.parameters)
        if self.takes_any:
            wanted |= VERL_ARGUMENTS if self.is_verl else set(arguments)
        return self.function(**{name: value for name, value in arguments.items() if name in wanted})


async def _all(results: list[Any]) -> list[Any]:
    return await asyncio.gather(*results)


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, str | bytes) or not math.isfinite(value) else float(value)
    except (TypeError, ValueError):
        return None


def _outcome(result: Any) -> Outcome:
    if result is None:
        return None
    values = result if isinstance(result, dict) else {"score": result}
    numbers = {}
    for name, value in values.items():
        number = _number(value)
        if number is not None:
            numbers[str(name)] = number
    if "score" not in numbers:
        return f"It returned {result!r:.80}: not a finite number, nor a dict with one as 'score'."
    return numbers


def _load(spec: str) -> Callable[..., Any]:
    if spec.startswith(PYTHON_LABEL):
        raise UserError(f"The reward {spec} was a Python object. Start this run from its script, or give --reward.")
    if ".py" not in spec:
        hint = did_you_mean(spec, built_in(""))
        raise UserError(
            f"There is no reward '{spec}'.{hint} Use one of {', '.join(built_in(''))}, or FILE.py:FUNCTION."
        )
    path, separator, name = spec.partition(".py:")
    if not separator:
        path = spec.removesuffix(".py")
        name = "compute_score"
    file = Path(f"{path}.py").absolute()
    if not file.is_file():
        raise UserError(f"The reward file {file} does not exist. Check the path.")
    if str(file) not in sys.modules:
        sys.path.insert(0, str(file.parent))  # so that it can import its neighbours
        module_spec = importlib.util.spec_from_file_location(str(file), file)
        assert module_spec and module_spec.loader
        sys.modules[str(file)] = importlib.util.module_from_spec(module_spec)
        module_spec.loader.exec_module(sys.modules[str(file)])
    module = sys.modules[str(file)]
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        defined = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise UserError(
            f"{file} has no function '{name}'. It has: {', '.join(defined) or 'none'}. Use FILE.py:FUNCTION."
        )
    return function
