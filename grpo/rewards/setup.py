"""All that a worker process needs to load the rewards."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle

from grpo.config.schema import RewardSettings
from grpo.rewards.loading import RewardFile
from megatron_bridge.errors import UserError


@dataclass(frozen=True, kw_only=True)
class RewardSetup:
    settings: RewardSettings
    pickled_functions: dict[str, bytes]  # those that a script has passed, by their labels

    @staticmethod
    def of(settings: RewardSettings, functions: Mapping[str, Callable[..., Any]]) -> "RewardSetup":
        pickled = {}
        for label, function in functions.items():
            try:
                pickled[label] = cloudpickle.dumps(function)  # closures and functions of __main__ too
            except Exception as error:  # an object's own pickling may raise anything
                raise UserError(
                    f"The reward {label.rpartition(':')[2]} can't be copied to its worker process ({error}). "
                    "Make such an object inside the function, on its first call."
                ) from error
        return RewardSetup(settings=settings, pickled_functions=pickled)

    @property
    def digest(self) -> str:
        """Changes when a reward file does."""
        digest = hashlib.sha256()
        for reward in filter(None, map(RewardFile.of, self.settings.reward)):
            digest.update(reward.file.read_bytes())
        return digest.hexdigest()[:16]
