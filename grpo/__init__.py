"""GRPO for language models. docs/python.md describes this interface; all that is not named here is internal."""

from typing import TYPE_CHECKING, Any

from grpo.types import LimitReachedError
from megatron_bridge.errors import UserError

if TYPE_CHECKING:
    from grpo.api import TrainResult, evaluate, generate, train

__all__ = ["LimitReachedError", "TrainResult", "UserError", "evaluate", "generate", "train"]


def __getattr__(name: str) -> Any:
    """Imported on first use: a reward worker, which imports this package too, needs none of it."""
    if name not in __all__:
        raise AttributeError(f"module 'grpo' has no attribute '{name}'")
    from grpo import api

    return getattr(api, name)
