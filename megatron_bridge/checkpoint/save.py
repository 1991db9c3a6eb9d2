"""Saving in the background. Each rank writes its own rectangles; rank 0 only learns each file's size and checksum."""

import os
import pickle
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import FileSystemWriter, SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from megatron_bridge.checkpoint.format import MANIFEST, METADATA, Manifest, size_and_checksum
from megatron_bridge.errors import UserError
from megatron_bridge.offload import host_buffer
from megatron_bridge.table import Shape
from megatron_bridge.weights.parts import Parts
from megatron_bridge.world import World

Index = list[tuple[WriteItem, Any]]  # a rank's rectangles, each with its place in the rank's file


class Report(NamedTuple):
    """All that a rank tells rank 0 about a save."""

    files: dict[str, tuple[int, int]]
    rectangles: Index | None = None  # None if it is as in the last save, which it is from the second on
    error: str | None = None


class Shares:
    """One rank's part of a save: a copy of its state on the host, and the writing of that copy."""

    def __init__(
        self, state: Mapping[str, Parts], shapes: Mapping[str, Shape], rank: int, device: torch.device
    ) -> None:
        self.rank, self.device = rank, device
        self.views = [view for parts in state.values() for view in parts.values()]
        self.items = [
            WriteItem(
                MetadataIndex(f"{kind}.{box.tensor}", box.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(
                    ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)),
                    TensorProperties(view.dtype),
                    torch.Size(shapes[box.tensor]),
                ),
            )
            for kind, parts in state.items()
            for box, view in parts.items()
        ]
        self.host: Tensor | None = None
        self.copies: dict[MetadataIndex, Tensor] = {}
        self.reported: Index | None = None

    def snapshot(self) -> None:
        if self.host is None:
            self.host = host_buffer(sum(view.nbytes for view in self.views), self.device)
            blocks = self.host.split([view.nbytes for view in self.views]) if self.views else ()
            for item, view, block in zip(self.items, self.views, blocks, strict=True):
                # Through numpy, so that each copy has a storage of its own size and is written without another copy.
                self.copies[item.index] = torch.from_numpy(block.numpy()).view(view.dtype).view(view.shape)
        for copy, view in zip(self.copies.values(), self.views, strict=True):
            copy.copy_(view, non_blocking=True)

    def resolve_data(self, item: WriteItem) -> Tensor:
        """The one method of a SavePlanner that the writer calls."""
        return self.copies[item.index]

    def write(self, folder: Path) -> Report:
        try:
            writer = FileSystemWriter(folder, per_thread_copy_ahead=0)
            writer.set_up_storage_writer(False, rank=self.rank, use_collectives=False)
            plan = writer.prepare_local_plan(SavePlan(self.items))
            places = {r.index: r.storage_data for r in writer.write_data(plan, cast(SavePlanner, self)).wait()}
            names = {place.relative_path for place in places.values()}
            files = {name: size_and_checksum(folder / name) for name in names}
        except (OSError, RuntimeError) as error:  # torch.save wraps a failed write in a RuntimeError
            return Report({}, error=f"rank {self.rank}: {_root_cause(error)}")
        index = [(item, places[item.index]) for item in self.items]
        changed, self.reported = index != self.reported, index
        return Report(files, index if changed else None)


class Coordinator:
    """Rank 0's part of a save: the index of all rectangles, the manifest, and making the folder visible."""

    def __init__(self) -> None:
        self.indices: dict[int, Index] = {}
        self.metadata = b""
        self.entry: tuple[int, int] | None = None

    def finish(self, partial: Path, folder: Path, reports: list[Report], info: dict[str, Any]) -> str | None:
        """Returns what went wrong, if anything did."""
        if changed := {rank: report.rectangles for rank, report in enumerate(reports) if report.rectangles is not None}:
            self.indices |= changed
            self.metadata, self.entry = pickle.dumps(self._merge()), None
        failure = next((report.error for report in reports if report.error), None)
        try:
            if failure is None:
                (partial / METADATA).write_bytes(self.metadata)
                self.entry = self.entry or size_and_checksum(partial / METADATA)
                files = {name: entry for report in reports for name, entry in report.files.items()}
                Manifest({METADATA: self.entry, **files}, info).write(partial)
                _sync(partial / METADATA, partial / MANIFEST, partial)
                partial.rename(folder)
                _sync(folder.parent)
                return None
        except OSError as error:
            failure = str(error)
        shutil.rmtree(partial, ignore_errors=True)
        return failure

    def _merge(self) -> Metadata:
        tensors: dict[str, Any] = {}
        places = {}
        for item, place in (entry for index in self.indices.values() for entry in index):
            data = cast(TensorWriteData, item.tensor_data)
            tensors.setdefault(item.index.fqn, TensorStorageMetadata(data.properties, data.size, [])).chunks.append(
                data.chunk
            )
            places[item.index] = place
        return Metadata(tensors, storage_data=places, version=CURRENT_DCP_VERSION)


class Saver:
    """All ranks call each method. The training groups are never used: the writing thread has a group of its own."""

    def __init__(self, world: World, state: Mapping[str, Parts], shapes: Mapping[str, Shape]) -> None:
        """Over all ranks, `state` must hold each element once."""
        self.world = world
        self.shares = Shares(state, shapes, world.rank, world.device)
        self.coordinator = Coordinator()
        self.group = dist.new_group(backend="gloo", timeout=world.timeout)
        self.thread = ThreadPoolExecutor(1, "save")
        self.pending: Future[None] | None = None

    def snapshot(self) -> None:
        """Copy the state to the host, once the last save is over. Training may go on when this returns."""
        self.wait()
        self.shares.snapshot()
        self.world.synchronize()

    def write(self, folder: Path, info: dict[str, Any], then: Callable[[], None] = lambda: None) -> None:
        """Start writing the snapshot. `folder` appears only when it is complete, and rank 0 then calls `then`."""
        self.pending = self.thread.submit(self._write, folder, info, then)

    @property
    def failed(self) -> bool:
        return self.pending is not None and self.pending.done() and self.pending.exception() is not None

    def wait(self) -> None:
        pending, self.pending = self.pending, None
        if pending is not None:
            pending.result()

    def _write(self, folder: Path, info: dict[str, Any], then: Callable[[], None]) -> None:
        partial, first = folder.with_name(f".{folder.name}.partial"), self.world.rank == 0
        if first:
            shutil.rmtree(partial, ignore_errors=True)
        dist.barrier(self.group)
        reports: list[Any] = [None] * self.world.size
        dist.gather_object(self.shares.write(partial), reports if first else None, 0, self.group)
        failure = [self.coordinator.finish(partial, folder, reports, info) if first else None]
        dist.broadcast_object_list(failure, 0, self.group)
        if failure[0]:
            raise UserError(
                f"The checkpoint {folder} could not be written ({failure[0]}). Earlier checkpoints are untouched. "
                "Free some space or mend the permissions, then start the same command again."
            )
        if first:
            then()


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__context__) if error.__context__ and not isinstance(error, OSError) else error


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
