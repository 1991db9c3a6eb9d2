"""The inside of a worker process. It loads some rewards, and answers calls until its rank ends."""

import asyncio
import inspect
import threading
from multiprocessing.connection import Connection
from typing import NamedTuple

from grpo.rewards.functions import Outcome, RewardFunction, RewardRequest
from grpo.rewards.math_equality import parsed
from grpo.workers.child import connect_to_rank, users_traceback
from megatron_bridge.errors import UserError


class CallFailure(NamedTuple):
    why: str
    is_overrun: bool = False

    @staticmethod
    def overrun(timeout: float) -> "CallFailure":
        return CallFailure(f"It took more than {timeout:g} s (--reward-timeout), and was cut off.", is_overrun=True)


CallResult = list[Outcome] | CallFailure


def serve() -> None:
    pipe = connect_to_rank()
    setup, specs, is_async = pipe.recv()
    try:
        rewards = {spec: RewardFunction(spec, setup) for spec in specs}
        if "math" in specs:
            parsed("x")  # its imports take a second, which should not count against the first call
    except UserError as error:
        pipe.send(str(error))
        return
    except Exception as error:
        pipe.send(f"A reward file fails to load:\n{users_traceback(error)}")
        return
    pipe.send({spec: reward.signature for spec, reward in rewards.items()})
    loop = asyncio.new_event_loop()  # one for all calls: async clients stay bound to their first
    if is_async:
        arguments = (pipe, rewards, loop, setup.settings.reward_timeout)
        threading.Thread(target=_start_calls_as_they_come, args=arguments, daemon=True).start()
        loop.run_forever()
    while True:
        number, spec, request = pipe.recv()
        pipe.send((number, _call(rewards[spec], request, loop)))


def _call(reward: RewardFunction, request: RewardRequest, loop: asyncio.AbstractEventLoop) -> CallResult:
    try:
        returned = reward.call(request)
        if inspect.isawaitable(returned):
            returned = loop.run_until_complete(returned)
        return reward.outcomes(returned, len(request.completions))
    except Exception as error:
        return CallFailure(users_traceback(error))


def _start_calls_as_they_come(
    pipe: Connection, rewards: dict[str, RewardFunction], loop: asyncio.AbstractEventLoop, timeout: float
) -> None:
    async def answer(number: int, spec: str, request: RewardRequest) -> None:
        pipe.send((number, await _call_async(rewards[spec], request, timeout)))

    while True:
        asyncio.run_coroutine_threadsafe(answer(*pipe.recv()), loop)


async def _call_async(reward: RewardFunction, request: RewardRequest, timeout: float) -> CallResult:
    limit = asyncio.timeout(timeout)
    try:
        async with limit:
            returned = await reward.call(request)
        return reward.outcomes(returned, len(request.completions))
    except Exception as error:
        return CallFailure.overrun(timeout) if limit.expired() else CallFailure(users_traceback(error))
