"""An adapter's two matrix products. Each adds its result to the frozen layer's as it writes it.

A separate sum would read and write the layer's whole output once more, and its input's gradient too.
"""

from typing import Any

import torch
from torch import Tensor


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Returns total + left @ right, in the memory of `total`, which nothing else may need.

    Autograd is not told, since it refuses to change the views that the libraries' linear layers return.
    """
    total = total.data.contiguous()
    _rows(total).addmm_(_rows(left), right)
    return total


class _ProjectDown(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, a)
        return x.view_as(x), x @ a.T

    @staticmethod
    def backward(ctx: Any, d_x_of_layer: Tensor, d_low: Tensor) -> tuple[Tensor, Tensor]:
        x, a = ctx.saved_tensors
        return _add_product(d_x_of_layer, d_low, a), _rows(d_low).T @ _rows(x)


class _ProjectUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layers_output: Tensor, low: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(low, b)
        return _add_product(layers_output, low, b.T)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        low, b = ctx.saved_tensors
        return d_out, d_out @ b, _rows(d_out).T @ _rows(low)


def project_down(x: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `x`, which the frozen layer alone must take, and x @ a.T."""
    result: tuple[Tensor, Tensor] = _ProjectDown.apply(x, a)
    return result


def project_up(layers_output: Tensor, low: Tensor, b: Tensor) -> Tensor:
    """Returns layers_output + low @ b.T, and overwrites `layers_output`."""
    result: Tensor = _ProjectUp.apply(layers_output, low, b)
    return result
