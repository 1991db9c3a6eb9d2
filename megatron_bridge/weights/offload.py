"""Making room on the device: tensors keep their identity and their views while their memory is away."""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor


def host_buffer(nbytes: int, device: torch.device) -> Tensor:
    """Bytes on the host, pinned if `device` is a GPU. torch's pinned allocator would round up to a power of two."""
    buffer = torch.zeros(nbytes, dtype=torch.uint8)
    if device.type == "cuda" and nbytes:
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(buffer.data_ptr(), nbytes, 0))
        # Views outlive the tensor that they were cut from, so it is the storage whose end is awaited.
        weakref.finalize(buffer.untyped_storage(), runtime.cudaHostUnregister, buffer.data_ptr()).atexit = False
    return buffer


class Offloader:
    """Frees the storages behind some tensors, and brings them back."""

    def __init__(
        self,
        tensors: Iterable[Tensor],
        *,
        but_not: Iterable[Tensor] = (),
        keep_values: bool = True,
        is_constant: bool = False,
    ) -> None:
        """Without `keep_values`, they come back with arbitrary contents. Constant ones are copied to the host once."""
        by_address = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        for tensor in but_not:
            by_address.pop(tensor.untyped_storage().data_ptr(), None)
        self.storages = [storage for storage in by_address.values() if storage.nbytes()]
        self.sizes = [storage.nbytes() for storage in self.storages]
        self.keep_values = keep_values
        self.is_constant = is_constant
        self.host: Tensor | None = None
        self.is_offloaded = False

    def offload(self) -> None:
        if self.is_offloaded:
            return
        if self.host is None or not self.is_constant:
            for on_device, on_host in self._pairs():
                on_host.copy_(on_device)
        for storage in self.storages:
            storage.resize_(0)
        self.is_offloaded = True

    def onload(self) -> None:
        if not self.is_offloaded:
            return
        for storage, size in zip(self.storages, self.sizes, strict=True):
            storage.resize_(size)
        for on_device, on_host in self._pairs():
            on_device.copy_(on_host, non_blocking=True)
        self.is_offloaded = False

    def _pairs(self) -> Iterable[tuple[Tensor, Tensor]]:
        """Each storage's bytes, and their place on the host."""
        if not self.keep_values or not self.storages:
            return []
        device = self.storages[0].device
        if self.host is None:
            self.host = host_buffer(sum(self.sizes), device)
        views = [torch.empty(0, dtype=torch.uint8, device=device).set_(storage) for storage in self.storages]
        return zip(views, self.host.split(self.sizes), strict=True)
