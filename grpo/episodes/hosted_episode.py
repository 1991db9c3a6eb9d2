"""One episode in its worker process: it is played, waits for the rewards that read its environment, and is closed."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import TYPE_CHECKING, Any

from grpo.episodes.chat import Chat
from grpo.episodes.episode_setup import EpisodeSetup
from grpo.episodes.episode_thread import EpisodeThread
from grpo.episodes.loop_watch import EPISODE
from grpo.episodes.protocol import (
    SCORED_ENDINGS,
    EpisodeClosed,
    EpisodeFinished,
)
from grpo.episodes.tool_loop import ToolLoop
from grpo.episodes.user_code import UserCode
from grpo.rewards.functions import outcome_of
from grpo.types import LimitReachedError
from grpo.workers.child import users_traceback

if TYPE_CHECKING:
    from grpo.episodes.endpoint import Endpoint

UNWIND_SECONDS = 1  # that a cancelled episode has for its `finally` blocks, before its environment is closed


class Addresses:
    """The `base_url` of each episode that asks for one."""

    def __init__(self) -> None:
        self.endpoint: Endpoint | None = None
        self.lock = threading.Lock()

    def open(self, chat: Chat) -> str:
        with self.lock:
            if self.endpoint is None:
                from grpo.episodes.endpoint import Endpoint  # only now, since most agents need no server

                self.endpoint = Endpoint()
            return self.endpoint.open(chat)

    def forget(self, chat: Chat) -> None:
        if self.endpoint:
            self.endpoint.forget(chat)


class HostedEpisode:
    def __init__(
        self,
        number: int,
        user_code: UserCode,
        setup: EpisodeSetup,
        send: Callable[[object], None],
        addresses: Addresses,
    ) -> None:
        self.user_code = user_code
        self.setup = setup
        self.send = send  # to the rank
        self.addresses = addresses
        self.number = number
        self.thread = EpisodeThread()
        self.tool_loop = ToolLoop(user_code, setup.tool_schemas or [], self.thread)
        self.chat = Chat(number, setup.max_total_tokens, send, addresses.open, self.cancel)
        # Any thread may set these.
        self.cancelled = Future[None]()
        self.released = Future[None]()

    def cancel(self) -> None:
        _set(self.cancelled)

    def release(self) -> None:
        _set(self.released)

    def usable_thread(self) -> EpisodeThread:
        """The episode's own, unless a call hangs in it."""
        if self.thread.has_abandoned_call:
            self.thread.close()
            self.thread = EpisodeThread()
        return self.thread

    async def run(self, row: dict[str, Any]) -> EpisodeClosed:
        EPISODE.set(self.number)
        cancelled: asyncio.Future[Any] = asyncio.wrap_future(self.cancelled)
        playing = asyncio.create_task(self._play(row))
        await asyncio.wait([playing, cancelled], return_when=asyncio.FIRST_COMPLETED)
        if playing.done():
            finished = playing.result()
        else:
            finished = self._finished(returned=None)
            playing.cancel()
            await asyncio.wait([playing], timeout=UNWIND_SECONDS)
        self.chat.end()
        self.addresses.forget(self.chat)
        self.send(finished)
        if self.setup.environment_rewards:
            await asyncio.wait([asyncio.wrap_future(self.released), cancelled], return_when=asyncio.FIRST_COMPLETED)
        error = await self._close_environment()
        self.thread.close()
        return EpisodeClosed(self.number, error)

    async def _play(self, row: dict[str, Any]) -> EpisodeFinished:
        try:
            return self._finished(await self.thread.call(self.user_code.agent or self.tool_loop.play, row, self.chat))
        except BaseException as error:  # sys.exit() and a cancellation too
            # Through the address, a limit comes as whatever the agent's client makes of an HTTP error.
            if self.chat.refusal and (self.chat.has_address or _comes_from_a_limit(error)):
                return self._finished(returned=None)
            return EpisodeFinished(self.number, "error", users_traceback(error), tool_errors=self.tool_loop.tool_errors)

    def _finished(self, returned: Any) -> EpisodeFinished:
        """If its last request was refused, that is how it has ended."""
        finished = EpisodeFinished(self.number, outcome=outcome_of(returned), tool_errors=self.tool_loop.tool_errors)
        if refusal := self.chat.refusal:
            finished = finished._replace(ending=refusal.ending, why=refusal.why)
        if finished.outcome.failure and finished.ending in SCORED_ENDINGS:
            finished = finished._replace(ending="error", why=finished.outcome.failure)
        return finished

    async def _close_environment(self) -> str:
        """Returns its error, if it has one."""
        if self.tool_loop.environment_task:
            await asyncio.wait([self.tool_loop.environment_task])
        try:
            if hasattr(self.tool_loop.environment, "close"):
                await self.usable_thread().call(self.tool_loop.environment.close)
        except BaseException as error:
            return users_traceback(error)
        return ""


def _set(flag: Future[None]) -> None:
    with contextlib.suppress(InvalidStateError):
        flag.set_result(None)


def _comes_from_a_limit(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(map(_comes_from_a_limit, error.exceptions))
    return isinstance(error, LimitReachedError) or (error is not None and _comes_from_a_limit(error.__cause__))
