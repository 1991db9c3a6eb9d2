"""This process among the ranks that torchrun started."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from megatron_bridge import network
from megatron_bridge.kernels import cuda_toolkit


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    nodes: list[list[int]]  # the ranks of each node
    host_group: dist.ProcessGroup  # all ranks, over gloo: for Python objects, which should not pass through a GPU
    node_group: dist.ProcessGroup  # this node's ranks, over gloo
    timeout: timedelta  # of every collective

    @staticmethod
    def join(timeout: timedelta = timedelta(minutes=30)) -> "World":
        """Join the other ranks. A process that torchrun did not start is a world of one."""
        alone = "RANK" not in os.environ
        if alone:
            os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
        rank = int(os.environ["RANK"])
        size = int(os.environ["WORLD_SIZE"])
        local_rank = int(os.environ["LOCAL_RANK"])
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        network.raise_resource_limits()
        if torch.cuda.is_available():
            device = torch.device("cuda", local_rank)
            torch.cuda.set_device(device)
            # Without CUDA_HOME, fla compiles with pip's nvcc, which refuses pip's headers.
            if toolkit := cuda_toolkit():
                os.environ["CUDA_HOME"] = str(toolkit)
        else:
            device = torch.device("cpu")
            if local_size > 1:  # torchrun would leave each rank one thread, however many cores there are
                torch.set_num_threads(max(len(os.sched_getaffinity(0)) // local_size, 1))

        store = dist.HashStore() if alone else next(dist.rendezvous("env://", timeout=timeout))[0]
        # torchrun keeps its store when it restarts the ranks, and in it the addresses of the dead ones.
        store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        network.choose_interface(store, rank=rank, world_size=size, local_world_size=local_size)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        # NCCL makes its communicator in the first collective, which must have every rank in it.
        dist.all_reduce(torch.zeros(1, device=device))

        host_group = dist.new_group(backend="gloo", timeout=timeout)
        firsts = _gather(rank - local_rank, host_group)
        nodes = [[r for r in range(size) if firsts[r] == first] for first in sorted(set(firsts))]
        node_group, _ = dist.new_subgroups_by_enumeration(nodes, timeout=timeout, backend="gloo")
        return World(rank, size, device, nodes, host_group, node_group, timeout)

    def barrier(self) -> None:
        """Wait until every rank has come here. This does not wait for the device: see `synchronize`."""
        dist.barrier(self.host_group)

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return _gather(value, self.host_group)

    def gather_in_node[T](self, value: T) -> list[T]:
        return _gather(value, self.node_group)

    def broadcast[T](self, value: T) -> T:
        """Rank 0's value, on every rank."""
        box = [value]
        dist.broadcast_object_list(box, 0, self.host_group)
        return box[0]

    def synchronize(self) -> None:
        """Wait until this rank's device has done all that it was given."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def _gather[T](value: T, group: dist.ProcessGroup) -> list[T]:
    if group.size() == 1:
        return [value]
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values
