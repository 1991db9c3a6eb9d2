"""Sending the host's arrays to the device."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """The host goes on at once. A copy from memory that is not pinned would wait for all kernels before it."""
    tensor = torch.as_tensor(array)
    if device.type != "cuda":
        return tensor
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)
