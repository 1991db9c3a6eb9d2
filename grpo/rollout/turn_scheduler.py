"""Taking episodes' turns through the engine. A turn is submitted as soon as it is asked for, and waits for no other."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from grpo.config.parts import SamplingParams
from grpo.data.chat_format import ChatFormat, TemplateError
from grpo.data.prompts import Prompt
from grpo.episodes.agents import Agents
from grpo.episodes.dialogue import Dialogue
from grpo.episodes.protocol import (
    AgentEvent,
    EpisodeFinished,
    Refusal,
    Reply,
    TurnAbandoned,
    TurnAnswer,
    TurnRequest,
)
from grpo.episodes.turn_context import TurnContext
from grpo.rollout.assignment import request_seed
from grpo.rollout.vllm.engine import Engine, GenerationRequest
from grpo.types import Completion

IDLE_SECONDS = 0.1  # that an idle rank waits for its agents, before it looks for a request to stop
IDLE_SECONDS_WITH_PEERS = 0.005  # a peer's next turn needs this rank too
SETTLE_SECONDS = 0.005  # an idle engine starts once no request has come for so long, so that it gets a whole batch


class EpisodeToPlay(NamedTuple):
    group: int
    sample: int
    prompt: Prompt


@dataclass(kw_only=True)
class LiveEpisode:
    group: int
    sample: int
    dialogue: Dialogue
    requests: dict[int, str] = field(default_factory=dict)  # the engine's id of each that is under way
    submitted_turns: int = 0
    used_tokens: int = 0  # its first prompt, and all that it has sampled


@dataclass(kw_only=True)
class TurnScheduler:
    """Of one round of sampling."""

    engine: Engine
    agents: Agents
    chat_format: ChatFormat
    params: SamplingParams
    max_turns: int | None
    step: int
    on_finished: Callable[[LiveEpisode, EpisodeFinished], None]
    live: dict[int, LiveEpisode] = field(default_factory=dict)
    in_engine: dict[str, TurnContext] = field(default_factory=dict)

    def run(self, batches: list[list[EpisodeToPlay]], most_open: int, should_stop: Callable[[], bool]) -> bool:
        """On all ranks of a replica. The episodes of a batch start together. Returns whether it was stopped."""
        waiting = deque(batches)
        is_stopped = False
        idle_seconds = IDLE_SECONDS if self.engine.options.tp == 1 else IDLE_SECONDS_WITH_PEERS
        self.agents.events(0)  # a worker may have died since the last round
        is_idle = True
        while True:
            while waiting and self.agents.open_episodes + len(waiting[0]) <= most_open:
                self._start(waiting.popleft())
            if is_idle and self.agents.open_episodes:
                self._wait_for_requests(idle_seconds)
            else:
                self._handle(self.agents.events(0))

            completions = self.engine.step()  # None if no rank of the replica has a request
            for request_id, completion in (completions or {}).items():
                self._deliver(self.in_engine.pop(request_id), completion)

            if (waiting or self.agents.open_episodes) and not is_stopped and should_stop():
                is_stopped = True
                waiting.clear()
                self._cancel_all()
            is_idle = completions is None
            if is_idle and not self.engine.on_any_peer(bool(waiting or self.agents.open_episodes or self.in_engine)):
                return is_stopped

    def _start(self, batch: list[EpisodeToPlay]) -> None:
        for group, sample, prompt in batch:
            number = self.agents.start(prompt.agents_row, group)
            self.live[number] = LiveEpisode(group=group, sample=sample, dialogue=Dialogue(self.chat_format, prompt))

    def _wait_for_requests(self, seconds: float) -> None:
        events = self.agents.events(seconds)
        deadline = time.monotonic() + IDLE_SECONDS
        while events:
            self._handle(events)
            events = self.agents.events(SETTLE_SECONDS) if time.monotonic() < deadline else []

    def _handle(self, events: list[AgentEvent]) -> None:
        for event in events:
            episode = self.live.get(event.episode)
            if episode is None:
                continue  # it was cancelled
            if isinstance(event, TurnRequest):
                if refusal := self._submit(episode, event):
                    self._answer(event, refusal)
            elif isinstance(event, TurnAbandoned):
                if event.number in episode.requests:
                    self._abort([episode.requests.pop(event.number)])
                    episode.submitted_turns -= 1
                    self._answer(event, Refusal("error", "The turn was abandoned."))
            else:
                self._abort(list(episode.requests.values()))
                self.on_finished(self.live.pop(event.episode), event)

    def _submit(self, episode: LiveEpisode, request: TurnRequest) -> Refusal | None:
        params = self.params
        if episode.submitted_turns == self.max_turns:
            return Refusal("max_turns", f"The episode has had its {self.max_turns} turns (--max-turns).")
        try:
            context = episode.dialogue.context_for(request)
        except TemplateError as error:
            return Refusal("error", str(error))
        tokens = len(context.ids)
        is_first_turn = episode.used_tokens == 0
        if is_first_turn and tokens > params.max_prompt_tokens:
            why = f"Its first prompt has {tokens} tokens, and --max-prompt-tokens is {params.max_prompt_tokens}."
            return Refusal("prompt_too_long", why)
        if not context.ids or max(context.ids) >= self.chat_format.tokenizer.model_vocab:
            return Refusal("error", "The dialogue gives no tokens, or ids beyond the model's.")
        if is_first_turn:
            episode.used_tokens = tokens
        # An agent that forgets its history has a short context, and must still come to an end.
        room = params.max_total_tokens - max(tokens, episode.used_tokens)
        if room < 1:
            return Refusal(
                "max_tokens", f"The episode has used its {params.max_total_tokens} tokens (--max-total-tokens)."
            )

        piece = episode.dialogue.piece_before(context)
        generation = GenerationRequest(
            prompt_ids=np.array(context.ids, np.int32),
            seed=request_seed(params.seed, self.step, episode.group, episode.sample, turn=request.number),
            max_tokens=min(params.max_new_tokens, room, request.max_tokens or room),
            temperature=params.temperature,
            top_p=params.top_p,
            top_k=params.top_k,
            routes_from=piece.first_unrouted if piece else None,
        )
        request_id = self.engine.submit(generation)
        self.in_engine[request_id] = context
        episode.requests[request.number] = request_id
        episode.submitted_turns += 1
        return None

    def _deliver(self, context: TurnContext, completion: Completion) -> None:
        episode = self.live[context.request.episode]
        del episode.requests[context.request.number]
        reply = episode.dialogue.add_turn(context, completion)
        episode.used_tokens += reply.completion_tokens
        self._answer(context.request, reply)

    def _answer(self, request: TurnRequest | TurnAbandoned, answer: Reply | Refusal) -> None:
        self.agents.answer(TurnAnswer(request.episode, request.number, answer))

    def _abort(self, request_ids: list[str]) -> None:
        self.engine.abort(request_ids)
        for request_id in request_ids:
            del self.in_engine[request_id]

    def _cancel_all(self) -> None:
        self._abort(list(self.in_engine))
        self.live.clear()
        self.agents.cancel_all()
