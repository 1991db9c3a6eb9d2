"""The plan of a real run."""

import contextlib
import logging
import re
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from grpo.planner.advice import out_of_memory, shortfall, single_changes
from grpo.planner.plan import Choice, Hardware, Plan, Planner
from grpo.planner.search import Search
from megatron_bridge.errors import UserError
from megatron_bridge.kernels import Capability, Kernels

log = logging.getLogger(__name__)


def host_memory() -> int:
    """The node's, or the limit of the container or Slurm job that this process is in."""
    limits = [psutil.virtual_memory().total]
    with contextlib.suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().strip().rpartition("::")[2])
        files = (Path(f"/sys/fs/cgroup{folder}/memory.max") for folder in (group, *group.parents))
        limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    return int(min(limits))


def hardware_here(ranks_per_node: int, gpu_memory: int, gpu_capability: Capability) -> Hardware:
    """Only totals count: a plan from what is free at the moment would make a resume differ from the run."""
    if not gpu_memory:
        return Hardware(ranks_per_node, host_memory() // ranks_per_node, Kernels())
    return Hardware(ranks_per_node, gpu_memory, Kernels.for_gpu(gpu_capability), host_memory())


def admitted(planner: Planner, choice: Choice) -> Plan:
    """Refuses a layout that can't fit."""
    plan = planner.plan(choice)
    if plan.fits or not planner.settings.layout.memory_check:
        return plan
    if not planner.hardware.cuda:
        # A host gives out pages only as they are used, so limits on length that no sample reaches cost nothing.
        short = planner.changed(max_prompt_tokens=1, max_new_tokens=1, eval_max_new_tokens=None).plan(choice)
        if short.fits:
            log.warning("Samples of full length may not fit. %s", shortfall(plan))
            return plan
    helps = single_changes(planner, plan)
    helps += [other.choice.flags for other in Search(planner, {}).on(choice.layout.ranks, 1) if other.fits]
    raise UserError(
        f"This run can't fit in memory. {shortfall(plan)}\n"
        + f"Any one of these would fit: {'; '.join(helps)}\n" * bool(helps)
        + "--plan shows the whole plan, and --no-memory-check starts the run all the same."
    )


@contextlib.contextmanager
def explaining_out_of_memory(plan: Plan, phase: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # CUDA's allocator and vLLM's say the first, and torch's CPU allocator the second.
        if isinstance(error, RuntimeError) and not re.search("out of memory|DefaultCPUAllocator", str(error)):
            raise
        traceback.print_exception(error)  # to the rank's log
        raise UserError(out_of_memory(phase(), plan)) from error
