"""Copies between the host and the device. Which of them wait, and which are late, is as on a GPU."""

import ctypes

import torch

from emulator import runtime
from emulator.memory import on_host, unfinished_copies, use

_destinations = []  # of unfinished copies. torch's pinned allocator would not reuse them yet either


def copy(to, source, non_blocking=False):
    with torch._C.DisableTorchFunction():
        if not to.is_cuda or not source.is_cuda:
            _copy_across(to, source, non_blocking)
        else:
            on_host(to).copy_(on_host(source))
    return to


def _copy_across(to, source, non_blocking):
    on_device, in_host_memory = (to, source) if to.is_cuda else (source, to)
    stream = torch.cuda.current_stream(on_device.device)
    is_asynchronous = non_blocking and in_host_memory.is_pinned()
    if not is_asynchronous:
        stream.synchronize()
    use(in_host_memory)
    values = on_host(to) if to.is_cuda else to
    values.copy_(on_host(source) if source.is_cuda else source)
    # The default stream's kernels may reach its copies through tables of pointers, where `use` would not see them.
    is_late = not to.is_cuda or stream.cuda_stream
    if is_asynchronous and is_late and to.is_contiguous() and to.numel():
        if not unfinished_copies.value:
            _destinations.clear()
        _destinations.append(to.untyped_storage())
        arguments = (to.data_ptr(), to.nbytes, stream.cuda_stream)
        runtime.library().emulator_finish_later(*map(ctypes.c_size_t, arguments))
