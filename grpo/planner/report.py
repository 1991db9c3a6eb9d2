"""Plans for people and for programs."""

from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.table import Table

from grpo.planner.advice import NAMES, gib
from grpo.planner.estimate import Planner
from grpo.planner.plan import Plan
from grpo.planner.search import overheads
from megatron_bridge.errors import counted
from megatron_bridge.spec.layout import AXES
from megatron_bridge.spec.memory import GIB

BAR = 10  # characters for all of a rank's memory


def reason(plan: Plan) -> str:
    costs = overheads(plan.choice.layout, plan.choice.recompute, plan.hardware.ranks_per_node)
    if not costs:
        return "only data parallelism"
    return "pays for " + ", ".join(sorted(costs, key=lambda name: -costs[name]))


def _layout(plan: Plan) -> dict[str, Any]:
    layout, recompute, rollout_tp = plan.choice
    return {axis: getattr(layout, axis) for axis in (*AXES, "dp")} | {"rollout_tp": rollout_tp, "recompute": recompute}


def as_json(planner: Planner, plans: Sequence[Plan], commands: Sequence[str], advice: list[str]) -> dict[str, Any]:
    """Of the first plan. Sizes are bytes unless their name says otherwise."""
    plan = plans[0]
    return {
        "parameters": planner.model.parameters,
        "rank_parameters": plan.rank_parameters,
        "nodes": plan.nodes,
        "ranks": plan.choice.layout.ranks,
        "layout": _layout(plan),
        "peak_gib": plan.peak / GIB,
        "memory_gib": plan.hardware.memory / GIB,
        "fits": plan.fits,
        "phases": {phase: sum(parts.values()) for phase, parts in plan.phases.items()},
        "parts": {phase: {name: parts.get(name, 0) for name in NAMES} for phase, parts in plan.phases.items()},
        "micro_batch_tokens": plan.micro_batch_tokens,
        "logprob_pass": plan.logprob_bytes,
        "cached_sequences": plan.cached_sequences,
        "running_sequences": plan.running_sequences,
        "cache_blocks": plan.cache_blocks,
        "host": plan.host,
        "disk": planner.disk(),
        "layouts": [
            {"layout": _layout(p), "peak_gib": p.peak / GIB, "reason": reason(p), "command": command}
            for p, command in zip(plans, commands, strict=True)
            if p.fits
        ],
        "advice": advice,
    }


def _table(plan: Plan, blocks: bool) -> Table:
    def cell(nbytes: int) -> str:
        if not nbytes:
            return ""
        eighths = min(max(round(8 * BAR * nbytes / plan.hardware.memory), 1), 8 * BAR)
        bar = "#" * round(eighths / 8)
        if blocks:
            bar = "█" * (eighths // 8) + " ▏▎▍▌▋▊▉"[eighths % 8].strip()
        decimals = 1 if plan.peak > 10 * GIB else 2
        return f"{nbytes / GIB:5.{decimals}f} {bar}"

    table = Table("GiB, worst rank", *plan.phases, box=None, pad_edge=False)
    for part, name in NAMES.items():
        if any(part in parts for parts in plan.phases.values()):
            table.add_row(name, *(cell(parts.get(part, 0)) for parts in plan.phases.values()))
    totals = [sum(parts.values()) for parts in plan.phases.values()]
    colours = ["green" if total <= plan.hardware.memory else "red" for total in totals]
    table.add_row("total", *(f"[{c}]{cell(total)}" for c, total in zip(colours, totals, strict=True)), style="bold")
    return table


def show(console: Console, planner: Planner, plans: Sequence[Plan], commands: Sequence[str], advice: list[str]) -> None:
    def say(text: str = "") -> None:
        console.print(text, markup=False, highlight=False, soft_wrap=True)

    plan = plans[0]
    settings = planner.config.settings
    disk = planner.disk()
    layout = plan.choice.layout
    hardware = plan.hardware
    say(
        f"{settings.model.model}: {planner.model.parameters:,} parameters in {settings.model.dtype}, "
        f"samples of up to {planner.config.longest_trained:,} tokens"
    )
    devices = counted(hardware.ranks_per_node, "GPU" if hardware.cuda else "CPU rank")
    say(f"{plan.nodes} x {devices} of {gib(hardware.memory)}: {plan.choice.flags}, DP {layout.dp}\n")
    console.print(_table(plan, blocks=console.encoding.startswith("utf")), highlight=False)
    say(f"\n{'Fits' if plan.fits else 'Does not fit'}: the planned peak is {gib(plan.peak)}.")
    say(f"Micro-batches: up to {plan.rows:,} tokens a rank. Their log-prob pass takes {gib(plan.logprob_bytes)}.")
    if planner.has_engine:
        say(
            f"Engine: a replica runs up to {plan.running_sequences} sequences at once, "
            f"and its cache holds {plan.cached_sequences} of the longest."
        )
    if plan.host:
        parts = ", ".join(f"{name} {gib(size)}" for name, size in plan.host.items())
        say(f"Host memory a node: {gib(sum(plan.host.values()))} ({parts}).")
    say(
        f"Disk: {gib(disk['checkpoint'])} a checkpoint, {gib(disk['checkpoints'])} for all that exist at once, "
        f"and {gib(disk['export'])} for the export."
    )
    if plan.fits:
        say("\nLayouts that fit, with the least communication, idling and recomputation first:")
        for number, (other, command) in enumerate(zip(plans, commands, strict=True), 1):
            training = gib(sum(other.phases["train"].values()))
            say(f"{number}. {other.choice.flags}: trains in {training}; {reason(other)}\n   {command}")
    for line in advice:
        say(line)
