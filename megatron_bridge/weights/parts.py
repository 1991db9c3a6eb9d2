"""A rank's memory, seen as rectangles of Hugging Face tensors."""

import itertools
from collections.abc import Iterator

from safetensors import safe_open
from torch import Tensor

from megatron_bridge.layout import Shard
from megatron_bridge.source import Source
from megatron_bridge.table import Box

Parts = dict[Box, Tensor]  # each tensor is a contiguous view with its box's shape


def parts_of(shard: Shard, values: Tensor, start: int = 0) -> Iterator[tuple[Box, Tensor]]:
    """`values` lines up with the shard's flattened parameter from element `start` on, as optimizer state does."""
    flat = values.detach().view(-1)
    stop, at = start + len(flat), 0
    for box in shard.boxes:  # `start` and `stop` count from the box at hand
        for part in box.cover(max(start, 0), min(stop, box.numel)):
            yield part, flat[at : at + part.numel].view(part.sizes)
            at += part.numel
        start, stop = start - box.numel, stop - box.numel


def read(source: Source, name: str) -> Tensor:
    with safe_open(source.stored[name].file, "pt") as tensors:
        tensor: Tensor = tensors.get_tensor(name)
        return tensor


def load(source: Source, parts: Parts) -> None:
    """Fill the parts from the source's files. Only their own rectangles are read."""
    by_file = sorted(parts, key=lambda box: source.stored[box.tensor].file)
    for file, boxes in itertools.groupby(by_file, key=lambda box: source.stored[box.tensor].file):
        with safe_open(file, "pt") as tensors:
            for box in boxes:
                parts[box].copy_(tensors.get_slice(box.tensor)[box.slices])
