"""The gradients of the embedding and the head go straight into DDP's buffer, with no copy of a whole table between."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from megatron_bridge.patch import Patch


def already_added(weight: Tensor) -> Tensor:
    """A gradient with no entries. DDP counts a parameter as done only when autograd has given it one."""
    indices, values = torch.empty(1, 0, dtype=torch.long, device=weight.device), weight.new_empty(0, weight.shape[1])
    return torch.sparse_coo_tensor(indices, values, weight.shape, check_invariants=False)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight = weight
        return torch.nn.functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor) -> tuple[None, Tensor]:
        total = ctx.weight.main_grad
        ids, d_rows = ctx.saved_tensors[0].flatten(), d_rows.flatten(0, -2).to(total.dtype)
        # On each device, the one that adds a token's repeats in a fixed order.
        if total.is_cuda:
            total.index_put_((ids,), d_rows, accumulate=True)
        else:
            total.index_add_(0, ids, d_rows)
        return None, already_added(ctx.weight)


LOOKUP = Patch(
    "megatron.core.tensor_parallel.layers",
    "F",
    SimpleNamespace(**vars(torch.nn.functional) | {"embedding": _Lookup.apply}),
    "torch's embedding makes a whole table for each gradient; megatron-core avoids that only for untied ones on CUDA",
)
