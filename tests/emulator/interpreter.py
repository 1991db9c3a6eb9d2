"""Triton kernels run in Triton's own interpreter, directly on the device's memory."""

import types

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import autotuner, interpreter

from emulator.launch import map_tensors
from emulator.memory import on_host


def _pointer(tensor):
    if tensor.is_cuda:
        return on_host(tensor)
    if tensor.is_pinned() or not tensor.numel():
        return tensor
    raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")


def _arguments(_executor, args, kwargs):
    with torch._C.DisableTorchFunction():
        return map_tensors(_pointer, args), {name: map_tensors(_pointer, value) for name, value in kwargs.items()}


def _run_first_config(tuner, *args, **kwargs):
    """The interpreter's timings would mean nothing."""
    tuner.best_config = config = tuner.configs[0]
    if config.pre_hook:
        config.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | kwargs | config.all_kwargs())
    return tuner.fn.run(*args, **kwargs, **config.all_kwargs())


def install(_triton):
    interpreter.GridExecutor._init_args_hst = _arguments
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    autotuner.Autotuner.run = _run_first_config
    properties = {"multiprocessor_count": 132, "max_shared_mem": 232448}
    driver = types.SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=torch.cuda.current_device,
        get_benchmarker=lambda: None,
        utils=types.SimpleNamespace(get_device_properties=lambda _device: properties),
    )
    triton.runtime.driver.set_active(driver)
