"""Device memory, seen from the host."""

import ctypes

import torch

from emulator.runtime import POISON

HOST = torch.device("cpu")


def same_memory(tensor, device):
    """A tensor on `device` over the very bytes of `tensor`. It does not keep them alive."""
    storage = tensor.untyped_storage()
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    if not storage.nbytes():
        raise RuntimeError(f"An illegal memory access: the memory of a tensor of shape {list(tensor.shape)} was freed.")
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device=device)
    return alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def on_host(tensor):
    return same_memory(tensor, HOST)


def poison(storage, start=0):
    ctypes.memset(storage.data_ptr() + start, POISON, storage.nbytes() - start)
