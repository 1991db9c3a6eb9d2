"""The inside of a worker process. It plays the episodes that its rank starts, all at once."""

import asyncio
import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from grpo.episodes.chat import Chat
from grpo.episodes.episode_setup import EpisodeSetup
from grpo.episodes.loop_watch import EPISODE, LoopWatch
from grpo.episodes.own_thread import OwnThread
from grpo.episodes.program import Program
from grpo.episodes.protocol import (
    SCORED_ENDINGS,
    CancelEpisode,
    EnvironmentsScored,
    EpisodeClosed,
    EpisodeFinished,
    ReleaseEnvironment,
    ScoreEnvironments,
    StartEpisode,
    TurnAnswer,
)
from grpo.episodes.tool_loop import ToolLoop
from grpo.rewards.functions import RewardFunction, outcome_of
from grpo.rewards.serve import CallFailure, CallResult
from grpo.types import LimitReachedError
from grpo.workers.child import connect_to_rank, users_traceback
from megatron_bridge.errors import UserError

if TYPE_CHECKING:
    from grpo.episodes.endpoint import Endpoint

MOST_HELPER_THREADS = 4096  # behind asyncio.to_thread, whose default of a few dozen would make episodes wait
UNWIND_SECONDS = 1  # that a cancelled episode has for its `finally` blocks, before its environment is closed
LAST_SECONDS = 5  # to close environments in, once the rank has died


def serve() -> None:
    before_ending: list[Callable[[], None]] = []
    pipe = connect_to_rank(before_ending)
    setup: EpisodeSetup = pipe.recv()
    _keep_proxies_off_loopback()
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    loop.set_default_executor(ThreadPoolExecutor(MOST_HELPER_THREADS))
    try:
        program = Program(setup)
        rewards = {spec: RewardFunction(spec, setup.rewards) for spec in setup.environment_rewards if setup.rewards}
        pipe.send(program.check() if setup.tool_schemas is None else ())
    except UserError as error:
        pipe.send(str(error))
        return
    except Exception as error:
        pipe.send(f"A file of tools, an environment or an agent fails to load:\n{users_traceback(error)}")
        return
    before_ending.append(Host(pipe, loop, setup, program, rewards).close_all)
    while True:
        with contextlib.suppress(SystemExit, KeyboardInterrupt):  # asyncio lets these out of any task of users'
            loop.run_forever()


def _keep_proxies_off_loopback() -> None:
    """Or a cluster's HTTP proxy would be sent an agent's requests to `chat.base_url`."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if exempt != "*":
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(filter(None, (exempt, "127.0.0.1")))))


class Host:
    def __init__(
        self,
        pipe: Connection,
        loop: asyncio.AbstractEventLoop,
        setup: EpisodeSetup,
        program: Program,
        rewards: dict[str, RewardFunction],
    ) -> None:
        self.pipe = pipe
        self.loop = loop
        self.setup = setup
        self.program = program
        self.rewards = rewards
        self.episodes: dict[int, HostedEpisode] = {}
        self.outbox = queue.SimpleQueue[object]()
        self.endpoint: Endpoint | None = None
        self.endpoint_lock = threading.Lock()
        self.watch = LoopWatch(loop, self.outbox.put, self._is_cancelled)
        threading.Thread(target=self._write, name="to-rank", daemon=True).start()
        threading.Thread(target=self._read, name="from-rank", daemon=True).start()

    def _is_cancelled(self, number: int) -> bool:
        episode = self.episodes.get(number)
        return episode is None or episode.cancelled.done()

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # the rank has ended
            while True:
                self.pipe.send(self.outbox.get())

    def _read(self) -> None:
        """In a thread, so that replies and cancellations arrive even while the event loop is blocked."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._receive(self.pipe.recv())

    def _receive(self, message: object) -> None:
        if isinstance(message, StartEpisode):
            self.episodes[message.episode] = HostedEpisode(self, message.episode)
            asyncio.run_coroutine_threadsafe(self.episodes[message.episode].run(message.row), self.loop)
        elif isinstance(message, ScoreEnvironments):
            asyncio.run_coroutine_threadsafe(self._score(message), self.loop)
        elif isinstance(message, TurnAnswer) and (episode := self.episodes.get(message.episode)):
            episode.chat.deliver(message)
        elif isinstance(message, CancelEpisode) and (episode := self.episodes.get(message.episode)):
            episode.cancel()
        elif isinstance(message, ReleaseEnvironment) and (episode := self.episodes.get(message.episode)):
            _set(episode.released)

    async def _score(self, call: ScoreEnvironments) -> None:
        assert self.setup.rewards
        timeout = self.setup.rewards.settings.reward_timeout
        reward = self.rewards[call.spec]
        limit = asyncio.timeout(timeout)
        result: CallResult
        try:
            episodes = [self.episodes[number] for number in call.request.episodes]
            environments = [episode.tool_loop.environment for episode in episodes]
            async with limit:
                returned = await episodes[0].free_thread().call(reward.call, call.request, environments)
            result = reward.outcomes(returned, len(environments))
        except (Exception, SystemExit) as error:
            result = CallFailure.overrun(timeout) if limit.expired() else CallFailure(users_traceback(error))
        self.outbox.put(EnvironmentsScored(call.call, result))

    def open_address(self, chat: Chat) -> str:
        with self.endpoint_lock:
            if self.endpoint is None:
                from grpo.episodes.endpoint import Endpoint  # only now, since most agents need no server

                self.endpoint = Endpoint()
            return self.endpoint.open(chat)

    def close_all(self) -> None:
        for episode in list(self.episodes.values()):
            episode.cancel()
        deadline = time.monotonic() + LAST_SECONDS
        while self.episodes and time.monotonic() < deadline:
            time.sleep(0.05)


class HostedEpisode:
    def __init__(self, host: Host, number: int) -> None:
        self.host = host
        self.number = number
        self.thread = OwnThread()
        self.tool_loop = ToolLoop(host.program, host.setup.tool_schemas or [], self.thread)
        self.chat = Chat(number, host.setup.max_total_tokens, host.outbox.put, host.open_address, self.cancel)
        # Any thread may set these.
        self.cancelled = Future[None]()
        self.released = Future[None]()

    def cancel(self) -> None:
        _set(self.cancelled)

    def free_thread(self) -> OwnThread:
        """The episode's own, unless a call hangs in it."""
        if self.thread.has_abandoned_call:
            self.thread.close()
            self.thread = OwnThread()
        return self.thread

    async def run(self, row: dict[str, Any]) -> None:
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
        if self.chat.has_address and self.host.endpoint:
            self.host.endpoint.forget(self.chat)
        self.host.outbox.put(finished)
        if self.host.setup.environment_rewards:
            await asyncio.wait([asyncio.wrap_future(self.released), cancelled], return_when=asyncio.FIRST_COMPLETED)
        error = await self._close_environment()
        self.thread.close()
        del self.host.episodes[self.number]
        self.host.outbox.put(EpisodeClosed(self.number, error))

    async def _play(self, row: dict[str, Any]) -> EpisodeFinished:
        try:
            return self._finished(
                await self.thread.call(self.host.program.agent or self.tool_loop.play, row, self.chat)
            )
        except BaseException as error:  # sys.exit() and a cancellation too
            # Through the address, a limit comes as whatever the agent's client makes of an HTTP error.
            if self.chat.refusals and (self.chat.has_address or _comes_from_a_limit(error)):
                return self._finished(returned=None)
            return EpisodeFinished(self.number, "error", users_traceback(error), tool_errors=self.tool_loop.tool_errors)

    def _finished(self, returned: Any) -> EpisodeFinished:
        finished = EpisodeFinished(self.number, outcome=outcome_of(returned), tool_errors=self.tool_loop.tool_errors)
        if self.chat.refusals:
            finished = finished._replace(ending=self.chat.refusals[-1].ending, why=self.chat.refusals[-1].why)
        if finished.outcome.failure and finished.ending in SCORED_ENDINGS:
            finished = finished._replace(ending="error", why=finished.outcome.failure)
        return finished

    async def _close_environment(self) -> str:
        """Returns its error, if it has one."""
        if self.tool_loop.making:
            await asyncio.wait([self.tool_loop.making])
        try:
            if hasattr(self.tool_loop.environment, "close"):
                await self.free_thread().call(self.tool_loop.environment.close)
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
