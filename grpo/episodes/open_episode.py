"""What a rank's pool knows of one episode: where it is played, how far it is, and how much time it has left."""

import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal

from grpo.episodes.episode_worker import EpisodeWorker
from grpo.episodes.protocol import HEARTBEAT_SECONDS, EpisodeFinished

# An episode is "waiting" only before it is played again. It is "finished", until the rest of its group is too, and then
# "being scored", only where a reward reads its live environment. Otherwise it goes from playing straight to closing.
Stage = Literal["waiting", "playing", "finished", "being scored", "closing"]


@dataclass(kw_only=True, eq=False)
class OpenEpisode:
    number: int
    row: dict[str, Any]
    group: Hashable
    worker: EpisodeWorker  # while it waits for a new one, the one that was lost
    stage: Stage = "waiting"
    finished: EpisodeFinished | None = None  # held back while the stage is "finished"
    is_paused: bool = False
    turns_in_engine: int = 0
    last_answered: float = 0.0
    seconds_left: float = 0.0
    frozen_seconds: float = 0.0  # in which its process was frozen, perhaps by another episode
    deducted_until: float = 0.0

    @property
    def is_accountable(self) -> bool:
        """Whether it is the only episode whose code its process may be running."""
        return self.stage == "playing" and self.worker.accountable_episode == self.number

    @property
    def is_suspect(self) -> bool:
        """Whether it was in its own code, and not waiting for the model, when its process fell silent."""
        fell_silent = self.worker.last_heard + 2 * HEARTBEAT_SECONDS
        return self.stage == "playing" and self.turns_in_engine == 0 and self.last_answered < fell_silent

    def begin(self, stage: Stage, seconds: float) -> None:
        """The episode may spend that many seconds in its own code in this stage."""
        self.stage = stage
        self.turns_in_engine = 0
        self.seconds_left = seconds
        self.frozen_seconds = 0.0
        self.deducted_until = time.monotonic()

    def deduct_own_time(self, until: float) -> None:
        """Only the time that the episode has spent in its own code counts."""
        seconds = until - self.deducted_until
        if seconds <= 0:
            return
        self.deducted_until = until
        waits_for_worker = not self.worker.is_loaded or self.worker.blocked_by not in (None, self.number)
        waits_for_rank = self.turns_in_engine > 0 or self.stage not in ("playing", "closing")
        if waits_for_worker or waits_for_rank:
            return
        if self.worker.is_frozen and not self.is_accountable:
            self.frozen_seconds += seconds
        else:
            self.seconds_left -= seconds
