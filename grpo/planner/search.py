"""The layouts that fit, best first."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from grpo.config.resolve import default_rollout_tp
from grpo.planner.estimate import Planner
from grpo.planner.plan import Choice, Plan
from grpo.rollout.vllm.rules import engine_layout_errors
from megatron_bridge.spec.layers.experts import Experts
from megatron_bridge.spec.layout import AXES, Layout
from megatron_bridge.spec.layout_rules import working_layouts

SEARCHED = (*AXES, "rollout_tp", "recompute")
MOST_NODES = 128
# Rough shares of a step's time. Rules of thumb: they only order the layouts.
RECOMPUTE = {"none": 0.0, "selective": 0.15, "full": 0.33}
SHARE_OF_A_DOUBLING = {"tp": 0.06, "cp": 0.12, "ep": 0.02, "etp": 0.12, "pp": 0.15}
SHARE_ACROSS_NODES = {"tp": 1.0, "cp": 0.1, "ep": 0.1, "etp": 1.0}


def overheads(layout: Layout, recompute: str, per_node: int) -> dict[str, float]:
    """What slows a step, each with a rough share of its time."""
    found = {f"{recompute} recomputation": RECOMPUTE[recompute]}
    ranks_spanned = {"tp": layout.tp, "cp": layout.tp * layout.cp, "ep": layout.etp * layout.ep, "etp": layout.etp}
    for axis, share_of_a_doubling in SHARE_OF_A_DOUBLING.items():
        size = getattr(layout, axis)
        if size == 1:
            continue
        share = share_of_a_doubling * math.log2(size)
        if ranks_spanned.get(axis, 1) > per_node:
            found[f"{axis.upper()} {size} across nodes"] = share + SHARE_ACROSS_NODES[axis]
        else:
            found[f"{axis.upper()} {size}"] = share
    return {name: share for name, share in found.items() if share}


class LayoutSearch:
    def __init__(self, planner: Planner, given: Mapping[str, Any]) -> None:
        """`given` holds the flags of SEARCHED that are fixed."""
        self.planner = planner
        self.given = given
        self.per_node = planner.hardware.ranks_per_node

    def _layouts(self, ranks: int) -> Iterator[Layout]:
        experts = self.planner.model.first(Experts)
        # Beyond these limits there are thousands of layouts, and no one would want them.
        limits = {"tp": self.per_node, "etp": self.per_node, "cp": 16, "pp": 16, "ep": ranks}

        def allowed(layout: Layout, axis: str) -> bool:
            size: int = getattr(layout, axis)
            if axis in self.given:
                return bool(size == self.given[axis])
            if axis == "etp" and size > 1 and experts and "ep" not in self.given:
                # A higher EP saves the same memory with less traffic.
                return size <= limits[axis] and experts.count % (layout.ep * size) > 0
            return size <= limits[axis]

        for layout in working_layouts(self.planner.model, ranks):
            if all(allowed(layout, axis) for axis in AXES):
                yield layout

    def engine_sizes(self, ranks: int) -> list[int]:
        planner = self.planner
        if not planner.has_engine:
            return [1]
        sizes = [self.given["rollout_tp"]] if "rollout_tp" in self.given else range(1, 2 * self.per_node + 1)
        machine = planner.hardware.machine(ranks)
        fp8 = planner.config.engine.fp8
        return [size for size in sizes if not any(engine_layout_errors(planner.model, size, machine, fp8))]

    def _with_engine(self, layout: Layout, recompute: str, sizes: list[int]) -> Plan:
        """A run's default --rollout-tp, or else the smallest, whose cache holds half its sequences at full length."""
        default = default_rollout_tp(layout.tp, self.planner.hardware.kernels.device)
        plans = []
        for size in sorted(sizes, key=lambda n: (n != default, n)):
            plan = self.planner.plan(Choice(layout, recompute, size))
            plans.append(plan)
            if plan.fits and 2 * plan.cached_sequences >= self.planner.engine_memory(size, layout.ranks).sequences:
                return plan
        if fitting := [plan for plan in plans if plan.fits]:
            in_node = [plan for plan in fitting if plan.choice.rollout_tp <= self.per_node]
            return max(in_node or fitting, key=lambda plan: plan.cached_sequences / plan.choice.rollout_tp)
        return min(plans, key=lambda plan: plan.peak)

    def best_for(self, ranks: int, count: int = 3) -> list[Plan]:
        """The best few that fit. If none does, the one that needs least; none if no layout works at all."""
        planner = self.planner
        sizes = self.engine_sizes(ranks)
        memory = self.planner.hardware.memory
        layouts = list(self._layouts(ranks)) if sizes else []
        if not layouts:
            return []
        modes = [self.given["recompute"]] if "recompute" in self.given else list(RECOMPUTE)

        # The engine size with which the least must be on the device, whatever the layout.
        lightest = min(sizes, key=lambda size: planner.engine_memory(size, ranks).weights)

        @functools.cache
        def at_rest(layout: Layout) -> float:
            return planner.peak_at_rest(layout, lightest)

        @functools.cache
        def least(layout: Layout, mode: str) -> float:
            return max(at_rest(layout), planner.least_training(Choice(layout, mode, lightest)))

        candidates = list(itertools.product(layouts, modes))
        candidates.sort(key=lambda candidate: sum(overheads(candidate[0], candidate[1], self.per_node).values()))
        found: dict[Layout, Plan] = {}
        for layout, mode in candidates:
            if layout in found or at_rest(layout) > memory or least(layout, modes[-1]) > memory:
                continue
            if least(layout, mode) <= memory and (plan := self._with_engine(layout, mode, sizes)).fits:
                found[layout] = plan
            if len(found) == count:
                break
        if found:
            return list(found.values())
        smallest = min(sorted(layouts, key=at_rest)[:32], key=lambda layout: least(layout, modes[-1]))
        return [self._with_engine(smallest, modes[-1], sizes)]

    def best_for_fewest_nodes(self) -> list[Plan]:
        """Doubles the nodes until something fits, and then tries the smaller numbers: above 8, multiples of 4."""
        tried: dict[int, list[Plan]] = {}

        def fits(nodes: int) -> bool:
            if nodes not in tried:
                tried[nodes] = self.best_for(nodes * self.per_node)
            return bool(tried[nodes]) and tried[nodes][0].fits

        fixed = Layout(1, **{axis: self.given[axis] for axis in AXES if axis in self.given})
        unit = math.lcm(fixed.fewest_ranks, self.given.get("rollout_tp", 1), self.per_node) // self.per_node
        nodes = unit
        while not fits(nodes):
            if 2 * nodes > MOST_NODES:
                return min(filter(None, tried.values()), key=lambda plans: plans[0].peak, default=[])
            nodes *= 2
        for fewer in range(unit, nodes, unit):
            is_usual = fewer <= 8 or (fewer % 4 == 0 and 2 * fewer > nodes)
            if is_usual and fits(fewer):
                return tried[fewer]
        return tried[nodes]
