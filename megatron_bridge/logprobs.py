"""The LM head and the log-softmax in one pass, tile by tile, so that logits never exist whole."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Tokens x vocabulary rows of one tile of float32 logits. A CPU's stays in cache; a GPU's keeps its cores busy.
TILE = {"cpu": (512, 2048), "cuda": (4096, 8192)}


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    temperature: float = 1.0,
    group: dist.ProcessGroup | None = None,
    vocab_size: int | None = None,
) -> Tensor:
    """log_softmax(hidden @ weight.T / temperature)[targets], as float32 [tokens]. Differentiable.

    `hidden` is [tokens, hidden] and `targets` is [tokens]; both are the same on every rank of `group`. `weight` is
    this rank's [vocabulary shard, hidden]: shards are equally long, in rank order, and rows from `vocab_size` on
    are padding.
    """
    return token_logprobs_and_entropy(
        hidden, weight, targets, temperature=temperature, group=group, vocab_size=vocab_size
    )[0]


def token_logprobs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    temperature: float = 1.0,
    group: dist.ProcessGroup | None = None,
    vocab_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """As token_logprobs, with each token's entropy in nats, which is differentiable too."""
    if hidden.ndim != 2 or weight.shape[1:] != hidden.shape[1:] or targets.shape != hidden.shape[:1]:
        shapes = ", ".join(str(list(x.shape)) for x in (hidden, weight, targets))
        raise ValueError(f"Expected [tokens, hidden], [vocabulary shard, hidden] and [tokens], but got {shapes}.")
    if not temperature > 0:
        raise ValueError(f"The temperature must be above 0, not {temperature}.")
    shard, shards = (0, 1) if group is None else (group.rank(), group.size())
    vocab_size = min(vocab_size or shards * len(weight), shards * len(weight))
    if ((targets < 0) | (targets >= vocab_size)).any():
        raise ValueError(f"Every target must be a token id from 0 to {vocab_size - 1}.")
    first = shard * len(weight)
    real_rows = min(max(vocab_size - first, 0), len(weight))
    result: tuple[Tensor, Tensor] = _FusedHead.apply(
        hidden, weight, targets.long() - first, real_rows, temperature, group if shards > 1 else None
    )
    return result


def _product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b with a float32 result: rounding logits to bfloat16 would cost a log-prob its second digit."""
    if a.is_cuda and a.dtype != torch.float32:
        return torch.mm(a, b, out_dtype=torch.float32)
    return torch.mm(a.float(), b.float())


def _blocks(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def _columns(targets: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
    """Each target's column in a tile, [tokens, 1], and whether it is in that tile at all."""
    columns = targets.clamp(rows.start, rows.stop - 1)
    return (columns - rows.start)[:, None], columns == targets


class _FusedHead(torch.autograd.Function):
    """With z = logits / temperature and p = softmax(z): log p[target], and the entropy -sum(p log p)."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        real_rows: int,
        temperature: float,
        group: dist.ProcessGroup | None,
    ) -> tuple[Tensor, Tensor]:
        tile_tokens, tile_rows = TILE.get(hidden.device.type, TILE["cuda"])
        # Running figures for each token: max z, sum(e), sum(e (z - max z)) and z[target], with e = exp(z - max z).
        # A shard of only padding keeps the first value of `peak`, which is finite so that it multiplies by 0.
        peak = hidden.new_full((len(hidden),), -1e30, dtype=torch.float32)
        sums = hidden.new_zeros((3, len(hidden)), dtype=torch.float32)
        mass, moment, chosen = sums

        def raise_peak(tokens: slice, to: Tensor) -> None:
            drop = peak[tokens] - to
            moment[tokens].addcmul_(mass[tokens], drop)
            sums[:2, tokens] *= drop.exp_()
            peak[tokens] = to

        for rows in _blocks(real_rows, tile_rows):
            columns, inside = _columns(targets, rows)
            for tokens in _blocks(len(hidden), tile_tokens):
                z = _product(hidden[tokens], weight[rows].T)
                if temperature != 1:
                    z /= temperature
                chosen[tokens] += z.gather(1, columns[tokens])[:, 0] * inside[tokens]
                raise_peak(tokens, torch.maximum(peak[tokens], z.amax(1)))
                e = z.sub_(peak[tokens, None]).exp()
                mass[tokens] += e.sum(1)
                moment[tokens] += e.mul_(z).sum(1)

        if group is not None:
            highest = peak.clone()
            dist.all_reduce(highest, dist.ReduceOp.MAX, group)
            raise_peak(slice(None), highest)
            dist.all_reduce(sums, group=group)

        log_total = peak + mass.log()
        entropy = mass.log() - moment / mass
        ctx.save_for_backward(hidden, weight, targets, log_total, entropy)
        ctx.settings = real_rows, temperature, group
        ctx.set_materialize_grads(False)
        return chosen - log_total, entropy

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_logprobs: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, log_total, entropy = ctx.saved_tensors
        real_rows, temperature, group = ctx.settings
        tile_tokens, tile_rows = TILE.get(hidden.device.type, TILE["cuda"])
        d_logprobs = torch.zeros_like(entropy) if d_logprobs is None else d_logprobs / temperature
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None

        for rows in _blocks(real_rows, tile_rows):
            columns, inside = _columns(targets, rows)
            d_rows = torch.zeros_like(weight[rows], dtype=torch.float32)
            for tokens in _blocks(len(hidden), tile_tokens):
                z = _product(hidden[tokens], weight[rows].T)
                if temperature != 1:
                    z /= temperature
                log_p = z.sub_(log_total[tokens, None])
                # d/dz = d_logprobs (onehot - p) - d_entropy p (log p + entropy)
                factor = -d_logprobs[tokens, None]
                if d_entropy is not None:
                    factor = factor - d_entropy[tokens, None] / temperature * (log_p + entropy[tokens, None])
                d_logits = log_p.exp_().mul_(factor)
                d_logits.scatter_add_(1, columns[tokens], (d_logprobs[tokens] * inside[tokens])[:, None])
                if hidden.is_cuda:
                    d_logits = d_logits.to(hidden.dtype)
                d_hidden[tokens] += _product(d_logits, weight[rows])
                if d_weight is not None:
                    d_rows += _product(d_logits.T, hidden[tokens])
            if d_weight is not None:
                d_weight[rows] = d_rows

        if d_weight is not None:
            d_weight[real_rows:] = 0
        if group is not None:
            dist.all_reduce(d_hidden, group=group)
        return d_hidden.to(hidden.dtype), d_weight, None, None, None, None
