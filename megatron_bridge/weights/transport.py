"""Whole Hugging Face tensors out of many ranks' parts, one at a time, through a staging buffer of fixed size.

A rank reads its own parts by pointer, and its node's other ranks' from their staging buffers. A part that no rank of
the node holds is sent to one of them, by the nearest rank that has it. The buffer has two halves, so that one
bucket fills while the other is read.
"""

import math
import pickle
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_bridge.table import Box, Shape
from megatron_bridge.weights import staging
from megatron_bridge.weights.parts import Parts
from megatron_bridge.world import World

BUCKET_BYTES = {"cpu": 16 << 20, "cuda": 256 << 20}
ALIGN = 256  # bytes; any dtype can start at such an offset


class _Item(NamedTuple):
    """A part, or as much of it as fits in a bucket."""

    box: Box
    dtype: torch.dtype
    holders: tuple[int, ...]
    own: Tensor | None  # its values, if this rank is one of the holders
    offset: int = 0  # in its half of a staging buffer, whichever rank's that is

    @property
    def nbytes(self) -> int:
        return self.box.numel * self.dtype.itemsize


@dataclass
class _Bucket:
    """This rank's share of the work on one bucket."""

    stage: list[_Item] = field(default_factory=list)
    send: list[tuple[_Item, int]] = field(default_factory=list)  # with the other rank, here and below
    receive: list[tuple[_Item, int]] = field(default_factory=list)
    read: list[tuple[_Item, int]] = field(default_factory=list)


class Transport:
    """Every rank must build it, and every rank must run each stream to its end."""

    def __init__(
        self,
        world: World,
        shapes: Mapping[str, Shape],
        parts: Parts,
        only_to: int | None = None,
        bucket_bytes: int | None = None,
    ) -> None:
        """`shapes` sets the order. Two ranks' parts must be the same box or not overlap."""
        self.world, self.shapes = world, shapes
        self.half = bucket_bytes or BUCKET_BYTES[world.device.type]
        buckets = list(self._fill_buckets(parts))
        self.half = max(bucket[-1].offset + _aligned(bucket[-1].nbytes) for bucket in buckets)
        moves = only_to is not None or any(len(item.holders) < world.size for bucket in buckets for item in bucket)

        shared = staging.share(world, 2 * self.half) if moves and only_to is None else None
        readers = range(world.size) if only_to is None else [only_to]
        nodes = world.nodes if shared else [[rank] for rank in readers]
        self.shares = shared is not None
        self.buffers = shared or {}
        if moves and not shared and world.rank in readers and world.size > 1:
            self.buffers[world.rank] = torch.empty(2 * self.half, dtype=torch.uint8, device=world.device)
        self.buckets = [self._route(bucket, nodes) for bucket in buckets]

    @property
    def bytes_by_route(self) -> dict[str, int]:
        """What this rank reads in one stream: by pointer, from a sibling's buffer, and what it is sent."""
        counts = dict.fromkeys(("own", "shared", "network"), 0)
        for item, rank in (entry for bucket in self.buckets for entry in bucket.read):
            counts["own" if item.own is not None else "network" if rank == self.world.rank else "shared"] += item.nbytes
        return counts

    def _fill_buckets(self, parts: Parts) -> Iterator[list[_Item]]:
        # Replicas send equal lists, and each distinct one is unpickled once.
        ranks_by_list = defaultdict(list)
        for rank, listed in enumerate(self.world.gather(pickle.dumps([(box, t.dtype) for box, t in parts.items()]))):
            ranks_by_list[listed].append(rank)
        holders: dict[str, dict[tuple[Box, torch.dtype], list[int]]] = defaultdict(lambda: defaultdict(list))
        for listed, ranks in ranks_by_list.items():
            for box, dtype in pickle.loads(listed):
                holders[box.tensor][box, dtype] += ranks

        bucket: list[_Item] = []
        used = 0
        for name, shape in self.shapes.items():
            if sum(box.numel for box, _ in holders[name]) != math.prod(shape):
                raise RuntimeError(f"The ranks' parts of {name} don't cover it exactly once.")
            for (box, dtype), ranks in holders[name].items():
                step, at = self.half // dtype.itemsize, 0
                for piece in (p for i in range(0, box.numel, step) for p in box.cover(i, min(i + step, box.numel))):
                    own = parts[box].view(-1)[at : at + piece.numel].view(piece.sizes) if box in parts else None
                    at += piece.numel
                    item = _Item(piece, dtype, tuple(sorted(ranks)), own)
                    if used + item.nbytes > self.half:
                        yield bucket
                        bucket, used = [], 0
                    bucket.append(item._replace(offset=used))
                    used += _aligned(item.nbytes)
        yield bucket

    def _route(self, items: list[_Item], nodes: list[list[int]]) -> _Bucket:
        me, bucket = self.world.rank, _Bucket()
        node_of = {rank: i for i, node in enumerate(self.world.nodes) for rank in node}
        for turn, item in enumerate(items):  # `turn` spreads the work over equally good ranks
            holders = set(item.holders)
            for node in nodes if item.own is not None else [node for node in nodes if me in node]:
                local = [rank for rank in node if rank in holders]
                via = local[turn % len(local)] if local else node[turn % len(node)]
                if not local:
                    distance = {rank: abs(node_of[rank] - node_of[via]) for rank in item.holders}
                    least = min(distance.values())
                    nearest = [rank for rank in item.holders if distance[rank] == least]
                    sender = nearest[(turn + via) % len(nearest)]
                    if sender == me:
                        bucket.send.append((item, via))
                    if via == me:
                        bucket.receive.append((item, sender))
                elif via == me and len(local) < len(node):
                    bucket.stage.append(item)
                if me in node:
                    bucket.read.append((item, via))
        return bucket

    def _slot(self, rank: int, number: int, item: _Item) -> Tensor:
        start = number % 2 * self.half + item.offset
        return self.buffers[rank][start : start + item.nbytes].view(item.dtype).view(item.box.sizes)

    def _start_filling(self, number: int) -> list[dist.Work]:
        if number == len(self.buckets):
            return []
        me, bucket = self.world.rank, self.buckets[number]
        for item in bucket.stage:
            self._slot(me, number, item).copy_(item.own)  # type: ignore[arg-type]
        operations = [dist.P2POp(dist.isend, item.own, to) for item, to in bucket.send]  # type: ignore[arg-type]
        operations += [dist.P2POp(dist.irecv, self._slot(me, number, item), by) for item, by in bucket.receive]
        return dist.batch_isend_irecv(operations) if operations else []

    def _meet_siblings(self) -> None:
        if self.shares:
            self.world.synchronize()
            dist.barrier(self.world.node_group)

    def stream(self) -> Iterator[tuple[str, Tensor]]:
        """Each tensor, whole. None lies in a staging buffer, so the reader may keep it; it must not change it."""
        missing = Counter({name: math.prod(shape) for name, shape in self.shapes.items()})
        whole = None
        transfers = self._start_filling(0)
        for number, bucket in enumerate(self.buckets):
            for transfer in transfers:
                transfer.wait()
            self._meet_siblings()  # this bucket is complete, and no one still reads the other half
            transfers = self._start_filling(number + 1)
            for item, via in bucket.read:
                name = item.box.tensor
                if item.own is not None and item.box.sizes == self.shapes[name]:
                    yield name, item.own
                    continue
                if whole is None:
                    whole = torch.empty(self.shapes[name], dtype=item.dtype, device=self.world.device)
                whole[item.box.slices] = self._slot(via, number, item) if item.own is None else item.own
                missing[name] -= item.box.numel
                if not missing[name]:
                    yield name, whole
                    whole = None
        self._meet_siblings()


def _aligned(nbytes: int) -> int:
    return math.ceil(nbytes / ALIGN) * ALIGN
