"""The inside of a worker process. It plays the episodes that its rank starts, all at once."""

import asyncio
import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

from grpo.episodes.episode_setup import EpisodeSetup
from grpo.episodes.hosted_episode import Addresses, HostedEpisode
from grpo.episodes.loop_watch import LoopWatch
from grpo.episodes.protocol import (
    HEARTBEAT_SECONDS,
    CancelEpisode,
    EnvironmentsScored,
    Heartbeat,
    ReleaseEnvironment,
    ScoreEnvironments,
    StartEpisode,
    TurnAnswer,
)
from grpo.episodes.user_code import UserCode
from grpo.rewards.functions import RewardFunction
from grpo.rewards.serve import CallFailure, CallResult
from grpo.workers.child import connect_to_rank, users_traceback
from megatron_bridge.errors import UserError

MOST_HELPER_THREADS = 4096  # behind asyncio.to_thread, whose default of a few dozen would make episodes wait
LAST_SECONDS = 5  # to close environments in, once the rank has died


def serve() -> None:
    """Its first message says that it has loaded users' code, or is the text of an error."""
    before_ending: list[Callable[[], None]] = []
    pipe = connect_to_rank(before_ending)
    setup: EpisodeSetup = pipe.recv()
    _keep_proxies_off_loopback()
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    loop.set_default_executor(ThreadPoolExecutor(MOST_HELPER_THREADS))
    try:
        user_code = UserCode(setup)
        rewards = {spec: RewardFunction(spec, setup.rewards) for spec in setup.environment_rewards if setup.rewards}
        is_checked = setup.tool_schemas is not None  # at the launch, by a process like this one
        pipe.send(() if is_checked else user_code.check())
    except UserError as error:
        pipe.send(str(error))
        return
    except Exception as error:
        pipe.send(f"A file of tools, an environment or an agent fails to load:\n{users_traceback(error)}")
        return
    before_ending.append(Host(pipe, loop, setup, user_code, rewards).close_all)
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
        user_code: UserCode,
        rewards: dict[str, RewardFunction],
    ) -> None:
        self.pipe = pipe
        self.loop = loop
        self.setup = setup
        self.user_code = user_code
        self.rewards = rewards
        self.episodes: dict[int, HostedEpisode] = {}
        self.outbox = queue.SimpleQueue[object]()
        self.addresses = Addresses()
        self.watch = LoopWatch(loop, self.outbox.put, self._is_cancelled)
        threading.Thread(target=self._write, name="to-rank", daemon=True).start()
        threading.Thread(target=self._read, name="from-rank", daemon=True).start()

    def _is_cancelled(self, number: int) -> bool:
        episode = self.episodes.get(number)
        return episode is None or episode.cancelled.done()

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # the rank has ended
            while True:
                try:
                    self.pipe.send(self.outbox.get(timeout=HEARTBEAT_SECONDS))
                except queue.Empty:
                    self.pipe.send(Heartbeat())

    def _read(self) -> None:
        """In a thread, so that replies and cancellations arrive even while the event loop is blocked."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._receive(self.pipe.recv())

    def _receive(self, message: object) -> None:
        if isinstance(message, StartEpisode):
            number = message.episode
            self.episodes[number] = HostedEpisode(number, self.user_code, self.setup, self.outbox.put, self.addresses)
            asyncio.run_coroutine_threadsafe(self._run(message), self.loop)
        elif isinstance(message, ScoreEnvironments):
            asyncio.run_coroutine_threadsafe(self._score(message), self.loop)
        elif isinstance(message, TurnAnswer) and (episode := self.episodes.get(message.episode)):
            episode.chat.deliver(message)
        elif isinstance(message, CancelEpisode) and (episode := self.episodes.get(message.episode)):
            episode.cancel()
        elif isinstance(message, ReleaseEnvironment) and (episode := self.episodes.get(message.episode)):
            episode.release()

    async def _run(self, start: StartEpisode) -> None:
        closed = await self.episodes[start.episode].run(start.row)
        del self.episodes[start.episode]
        self.outbox.put(closed)

    async def _score(self, call: ScoreEnvironments) -> None:
        assert self.setup.rewards
        timeout = self.setup.rewards.settings.reward_timeout * call.request.timeouts_allowed
        reward = self.rewards[call.spec]
        limit = asyncio.timeout(timeout)
        result: CallResult
        try:
            episodes = [self.episodes[number] for number in call.request.episodes]
            environments = [episode.tool_loop.environment for episode in episodes]
            async with limit:
                returned = await episodes[0].usable_thread().call(reward.call, call.request, environments)
            result = reward.outcomes(returned, len(environments))
        except (Exception, SystemExit) as error:
            result = CallFailure.overrun(timeout) if limit.expired() else CallFailure(users_traceback(error))
        self.outbox.put(EnvironmentsScored(call.call, result))

    def close_all(self) -> None:
        for episode in list(self.episodes.values()):
            episode.cancel()
        deadline = time.monotonic() + LAST_SECONDS
        while self.episodes and time.monotonic() < deadline:
            time.sleep(0.05)
