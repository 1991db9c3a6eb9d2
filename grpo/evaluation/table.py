"""The results as text for the console."""

from collections.abc import Iterator
from typing import Any

from megatron_bridge.errors import counted

LEGEND = "In brackets are 95% intervals over prompts."


def result_lines(results: list[dict[str, Any]]) -> Iterator[str]:
    for result in results:
        title = result["model"] if result["step"] is None else f"{result['model']}, step {result['step']}"
        counts = f"{counted(result['prompts'], 'prompt')} x {counted(result['samples'], 'sample')}"
        if result["failures"]:
            counts += f", of which {result['failures']} failed"
        yield ""
        yield f"{title}: {counts}"
        yield from _metric_lines(result, indent="  ")
        for name, of_set in result.get("sets", {}).items():
            yield f"  {name}: {counted(of_set['prompts'], 'prompt')}"
            yield from _metric_lines(of_set, indent="    ")
    yield ""
    yield LEGEND


def _metric_lines(summary: dict[str, Any], indent: str) -> Iterator[str]:
    for metric, estimate in summary["metrics"].items():
        if metric == "pass@1":
            continue  # it is the accuracy
        line = f"{indent}{metric:<9} {_with_interval(estimate, '.3f')}"
        if difference := (summary["difference"] or {}).get(metric):
            line += f"   {_with_interval(difference, '+.3f')}  {_verdict(difference)}"
        yield line


def _with_interval(estimate: dict[str, Any], form: str) -> str:
    return f"{estimate['mean']:{form}} [{estimate['low']:{form}}, {estimate['high']:{form}}]"


def _verdict(difference: dict[str, Any]) -> str:
    if difference["low"] > 0:
        return "better than the first"
    if difference["high"] < 0:
        return "worse than the first"
    return "no clear difference from the first"
