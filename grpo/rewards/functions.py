"""Loading a reward function, and calling it in TRL's form or verl's. This runs in a worker process."""

import asyncio
import importlib.util
import inspect
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from grpo.data.rows import Row
from grpo.rewards.builtin import built_in
from megatron_bridge.errors import UserError, did_you_mean

TRL_ARGUMENTS = {"prompts", "completions", "completion_ids", "trainer_state"}
VERL_ARGUMENTS = {"data_source", "solution_str", "ground_truth", "extra_info"}


@dataclass(frozen=True)
class Request:
    """Some completions of one prompt."""

    row: Row
    completions: list[str]
    completion_ids: list[list[int]]
    step: int

    def only(self, i: int) -> "Request":
        return Request(self.row, [self.completions[i]], [self.completion_ids[i]], self.step)


# For one completion: "score" and any other numbers; None if the reward does not apply; or text that says what failed.
Outcome = dict[str, float] | str | None


class Reward:
    def __init__(self, spec: str, format_pattern: str) -> None:
        self.spec = spec
        self.function: Callable[..., Any] = built_in(format_pattern).get(spec) or _load(spec)
        self.parameters = inspect.signature(self.function).parameters
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in self.parameters.values())
        self.verl = "solution_str" in self.parameters
        self.loop = asyncio.new_event_loop()  # one for all calls: async clients stay bound to their first

    def check(self, data: str, gaps: Mapping[str, str]) -> None:
        """Refuse a function that needs an argument that this data can't supply. `gaps` is as in data.sources."""
        offered = VERL_ARGUMENTS - {"ground_truth"} if self.verl else TRL_ARGUMENTS
        for name, p in self.parameters.items():
            if p.default is not p.empty or p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) or name in offered:
                continue
            column = "answer" if self.verl and name == "ground_truth" else name
            if column not in gaps:
                fix = (
                    "Name it with --answer-column" if column == "answer" else "Add that column, or see docs/rewards.md"
                )
                known = ", ".join(gaps) or "none"
                raise UserError(
                    f"The reward {self.spec} needs '{name}', and {data} has only the columns: {known}. {fix}."
                )
            if gaps[column]:
                raise UserError(
                    f"{gaps[column]}: there is no {column}, and the reward {self.spec} needs it. Fill it in."
                )

    def __call__(self, request: Request) -> list[Outcome]:
        row, count = request.row, len(request.completions)
        if self.verl:
            given = {"data_source": None, "extra_info": {}, **row.columns, "ground_truth": row.columns.get("answer")}
            results = [self._call(given | {"solution_str": text}) for text in request.completions]
            if any(inspect.isawaitable(result) for result in results):
                results = self.loop.run_until_complete(_all(results))
        else:
            chat = not isinstance(row.prompt, str)
            results = self._call(
                {name: [value] * count for name, value in row.columns.items()}
                | {
                    "prompts": [row.prompt] * count,
                    "completions": [[{"role": "assistant", "content": c}] if chat else c for c in request.completions],
                    "completion_ids": request.completion_ids,
                    "trainer_state": SimpleNamespace(global_step=request.step - 1),
                }
            )
            results = self.loop.run_until_complete(results) if inspect.isawaitable(results) else results
            if isinstance(results, str | dict) or not hasattr(results, "__len__") or len(results) != count:
                raise TypeError(
                    f"It must return a list with a value for each of {count} completions, not {results!r:.80}"
                )
        return [_outcome(result) for result in results]

    def _call(self, arguments: dict[str, Any]) -> Any:
        wanted = set(self.parameters)
        if self.takes_any:
            wanted |= VERL_ARGUMENTS if self.verl else set(arguments)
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
    numbers = {str(name): number for name, value in values.items() if (number := _number(value)) is not None}
    return (
        numbers
        if "score" in numbers
        else f"It returned {result!r:.80}: not a finite number, nor a dict with one as 'score'."
    )


def _load(spec: str) -> Callable[..., Any]:
    path, _, name = spec.partition(".py:") if ".py:" in spec else (spec.removesuffix(".py"), "", "compute_score")
    if ".py" not in spec:
        hint = did_you_mean(spec, built_in(""))
        raise UserError(
            f"There is no reward '{spec}'.{hint} Use one of {', '.join(built_in(''))}, or FILE.py:FUNCTION."
        )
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
