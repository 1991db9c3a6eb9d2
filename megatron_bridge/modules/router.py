"""A router that can be told which experts to use."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor


class _ForcedRoutes(NamedTuple):
    """In the place of megatron-core's RouterReplay, which is global to the process and replays all or nothing."""

    routes: Tensor  # [rows, top k]; -1 where the router chooses

    def get_replay_topk(
        self, scores: Tensor, k: int, groups: None, group_k: None, top_k: Callable[..., tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        chosen = torch.where(self.routes < 0, top_k(scores, k, groups, group_k)[1], self.routes)
        return scores.gather(1, chosen), chosen


class Router(TopKRouter):
    """Replayed experts still get their weights from this router's scores, so it learns as usual."""

    router_replay: _ForcedRoutes | None
    index: int  # among the whole model's expert layers

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        routes = kwargs["packed_seq_params"].routes
        if routes is not None:
            self.router_replay = _ForcedRoutes(routes[:, self.index].chunk(self.tp_group.size())[self.tp_group.rank()])
        try:
            return super().forward(hidden, *args, **kwargs)
        finally:
            self.router_replay = None
