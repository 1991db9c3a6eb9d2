"""What a rank sees of the agents that play its episodes."""

import itertools
from typing import Any, Protocol

from grpo.episodes.protocol import AgentEvent, EpisodeFinished, TurnAnswer, TurnRequest


class Agents(Protocol):
    @property
    def open_episodes(self) -> int:
        """Those that have started, and are not yet closed."""

    def start(self, row: dict[str, Any], group: int) -> int:
        """Returns the episode's number."""

    def answer(self, answer: TurnAnswer) -> None: ...

    def events(self, wait_seconds: float) -> list[AgentEvent]:
        """All that has happened since the last call. It waits only if nothing has."""

    def cancel_all(self) -> None:
        """They close in their own time."""


class SingleTurn:
    """The simplest agent: it asks for one reply to the prompt. It runs none of users' code, so it needs no process."""

    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.open_episodes = 0
        self.waiting: list[AgentEvent] = []

    def start(self, row: dict[str, Any], group: int) -> int:
        episode = next(self.numbers)
        self.open_episodes += 1
        self.waiting.append(TurnRequest(episode, number=0, messages=None))
        return episode

    def answer(self, answer: TurnAnswer) -> None:
        self.waiting.append(EpisodeFinished(answer.episode))

    def events(self, wait_seconds: float) -> list[AgentEvent]:
        events = self.waiting
        self.waiting = []
        self.open_episodes -= sum(isinstance(event, EpisodeFinished) for event in events)
        return events

    def cancel_all(self) -> None:
        self.waiting = []
        self.open_episodes = 0
