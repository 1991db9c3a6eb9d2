"""The layouts that fit, best first."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from grpo.planner.plan import Choice, Plan, Planner
from grpo.rollout.options import broken_engine_rules
from megatron_bridge.blocks import Experts
from megatron_bridge.layout import AXES, Layout, working_layouts

SEARCHED = (*AXES, "rollout_tp", "recompute")
MOST_NODES = 128
RECOMPUTE = {"none": 0.0, "selective": 0.15, "full": 0.33}


def overheads(layout: Layout, recompute: str, per_node: int) -> dict[str, float]:
    """What slows a step, each with a rough share of its time. Rules of thumb: they only order the layouts."""
    found = {f"{recompute} recomputation": RECOMPUTE[recompute]}
    for axis, doubling, span, across in (
        ("tp", 0.06, layout.tp, 1.0),
        ("cp", 0.12, layout.tp * layout.cp, 0.1),
        ("ep", 0.02, layout.etp * layout.ep, 0.1),
        ("etp", 0.12, layout.etp, 1.0),
        ("pp", 0.15, 1, 0.0),
    ):
        if (size := getattr(layout, axis)) > 1:
            leaves = span > per_node
            found[f"{axis.upper()} {size}{' across nodes' * leaves}"] = doubling * math.log2(size) + across * leaves
    return {name: share for name, share in found.items() if share}


class Search:
    def __init__(self, planner: Planner, given: Mapping[str, Any]) -> None:
        """`given` holds the flags of SEARCHED that are fixed."""
        self.planner, self.given, self.per_node = planner, given, planner.hardware.ranks_per_node

    def _layouts(self, ranks: int) -> Iterator[Layout]:
        experts = self.planner.model.sizes(Experts)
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

        return (x for x in working_layouts(self.planner.model, ranks) if all(allowed(x, axis) for axis in AXES))

    def engine_sizes(self, ranks: int) -> list[int]:
        planner = self.planner
        if not planner.samples:
            return [1]
        sizes = [self.given["rollout_tp"]] if "rollout_tp" in self.given else range(1, 2 * self.per_node + 1)
        cuda = planner.hardware.cuda
        fp8 = planner.settings.libraries.rollout_fp8
        return [n for n in sizes if not any(broken_engine_rules(planner.model, n, self.per_node, ranks, cuda, fp8))]

    def _with_engine(self, layout: Layout, recompute: str, sizes: list[int]) -> Plan:
        """A run's default --rollout-tp, or else the smallest, whose cache holds half its sequences at full length."""
        default, plans = layout.tp if self.planner.hardware.cuda else 1, []
        for size in sorted(sizes, key=lambda n: (n != default, n)):
            plans.append(plan := self.planner.plan(Choice(layout, recompute, size)))
            if plan.fits and 2 * plan.cached_sequences >= self.planner.serving(size, layout.ranks).sequences:
                return plan
        if fitting := [plan for plan in plans if plan.fits]:
            in_node = [plan for plan in fitting if plan.choice.rollout_tp <= self.per_node]
            return max(in_node or fitting, key=lambda plan: plan.cached_sequences / plan.choice.rollout_tp)
        return min(plans, key=lambda plan: plan.peak)

    def on(self, ranks: int, count: int = 3) -> list[Plan]:
        """The best few that fit. If none does, the one that needs least; none if no layout works at all."""
        planner, sizes, memory = self.planner, self.engine_sizes(ranks), self.planner.hardware.memory
        layouts = list(self._layouts(ranks)) if sizes else []
        if not layouts:
            return []
        modes = [self.given["recompute"]] if "recompute" in self.given else list(RECOMPUTE)

        # The engine size with which the least must be on the device, whatever the layout.
        lightest = min(sizes, key=lambda size: planner.serving(size, ranks).weights)

        @functools.cache
        def at_rest(layout: Layout) -> float:
            return planner.peak_at_rest(layout, lightest)

        @functools.cache
        def least(layout: Layout, mode: str) -> float:
            return max(at_rest(layout), planner.least_training(Choice(layout, mode, lightest)))

        candidates = [(layout, mode) for layout in layouts for mode in modes]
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

    def on_fewest_nodes(self) -> list[Plan]:
        """Doubles the nodes until something fits, and then tries the smaller numbers: above 8, multiples of 4."""
        tried: dict[int, list[Plan]] = {}

        def fits(nodes: int) -> bool:
            if nodes not in tried:
                tried[nodes] = self.on(nodes * self.per_node)
            return bool(tried[nodes]) and tried[nodes][0].fits

        fixed = Layout(1, **{axis: self.given[axis] for axis in AXES if axis in self.given})
        unit = math.lcm(fixed.fewest_ranks, self.given.get("rollout_tp", 1), self.per_node) // self.per_node
        doubled = [unit << i for i in range(MOST_NODES.bit_length()) if unit << i <= max(MOST_NODES, unit)]
        if enough := next(filter(fits, doubled), None):
            fewer = (n for n in range(unit, enough, unit) if n <= 8 or (n % 4 == 0 and 2 * n > enough))
            return tried[next(filter(fits, fewer), enough)]
        return min(filter(None, tried.values()), key=lambda plans: plans[0].peak, default=[])
