"""Making room on the device: tensors keep their identity and their views while their memory is away."""

import math
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

ALIGNMENT = 8  # bytes; any dtype can start at such an offset


def host_buffer(nbytes: int, device: torch.device) -> Tensor:
    """Bytes on the host, pinned if `device` is a GPU. torch's pinned allocator would round up to a power of two."""
    buffer = torch.zeros(nbytes, dtype=torch.uint8)
    if device.type == "cuda" and nbytes:
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(buffer.data_ptr(), nbytes, 0))
        # Views outlive the tensor that they were cut from, so it is the storage whose end is awaited.
        weakref.finalize(buffer.untyped_storage(), runtime.cudaHostUnregister, buffer.data_ptr()).atexit = False
    return buffer


def host_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies on the host, in one pinned buffer. A copy from pageable memory is several times slower, and blocks."""
    sizes = [math.ceil(tensor.nbytes / ALIGNMENT) * ALIGNMENT for tensor in tensors]
    buffer = host_buffer(sum(sizes), tensors[0].device)
    copies = []
    for tensor, block in zip(tensors, buffer.split(sizes), strict=True):
        copy = block[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        copies.append(copy.copy_(tensor.detach()))
    return copies


class Parking:
    """Frees the storages behind some tensors, and brings them back."""

    def __init__(self, tensors: Iterable[Tensor], keep_values: bool = True, but_not: Iterable[Tensor] = ()) -> None:
        others = {tensor.untyped_storage().data_ptr() for tensor in but_not}
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self.storages = [(s, s.nbytes()) for address, s in storages.items() if address not in others and s.nbytes()]
        self.keep_values = keep_values
        self.host: Tensor | None = None
        self.parked = False

    def _copies(self) -> Iterable[tuple[Tensor, Tensor]]:
        """Each storage's bytes, and their place on the host."""
        if not self.keep_values or not self.storages:
            return []
        sizes, device = [size for _, size in self.storages], self.storages[0][0].device
        if self.host is None:
            self.host = host_buffer(sum(sizes), device)
        views = [torch.empty(0, dtype=torch.uint8, device=device).set_(storage) for storage, _ in self.storages]
        return zip(views, self.host.split(sizes), strict=True)

    def park(self) -> None:
        if not self.parked:
            for view, host in self._copies():
                host.copy_(view)
            for storage, _ in self.storages:
                storage.resize_(0)
            self.parked = True

    def fetch(self) -> None:
        """Without `keep_values`, the tensors come back with arbitrary contents."""
        if self.parked:
            for storage, size in self.storages:
                storage.resize_(size)
            for view, host in self._copies():
                view.copy_(host, non_blocking=True)
            self.parked = False
