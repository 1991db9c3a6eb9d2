"""The inside of a worker process. It loads some rewards, and answers calls until its rank ends."""

import asyncio
import inspect
import threading
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

from grpo.rewards.functions import Outcome, RewardFunction, RewardRequest
from grpo.rewards.limits import LONGEST_FAILURE, cut
from grpo.rewards.math_equality import parsed
from grpo.workers.child import connect_to_rank, users_traceback
from megatron_bridge.errors import UserError


class CallFailure(NamedTuple):
    why: str
    is_overrun: bool = False
    needs_environments: bool = False  # the call is to be made again, in the process where they live

    @staticmethod
    def raised(error: BaseException) -> "CallFailure":
        return CallFailure(cut(users_traceback(error), LONGEST_FAILURE))

    @staticmethod
    def overrun(timeout: float) -> "CallFailure":
        return CallFailure(f"It took more than {timeout:g} s (--reward-timeout), and was cut off.", is_overrun=True)


CallResult = list[Outcome] | CallFailure
NEEDS_ENVIRONMENTS = CallFailure(
    "It reads `environments`, which needs a whole group to run at once. Raise --max-concurrent-episodes to the "
    "group's size or more, or score in the environment's get_reward().",
    needs_environments=True,
)


class AbsentEnvironments:
    """Stands for `environments` in a process that does not have them, and notes any use of it."""

    was_read = False

    def _read(self, *_: Any) -> NoReturn:
        self.was_read = True
        raise RuntimeError("The environments live in another process, where this call will be made again.")

    __getattr__ = __getitem__ = __len__ = __reduce_ex__ = _read
    __class__ = property(_read)  # isinstance() asks for it

    def for_reward(self, reward: RewardFunction) -> "AbsentEnvironments | None":
        return self if reward.spec in reward.setup.may_read_environments else None


def serve() -> None:
    pipe = connect_to_rank()
    setup, specs, is_async = pipe.recv()
    try:
        rewards = {spec: RewardFunction(spec, setup) for spec in specs}
        signatures = {spec: reward.signature for spec, reward in rewards.items()}
        if "math" in specs:
            parsed("x")  # its imports take a second, which should not count against the first call
    except UserError as error:
        pipe.send(str(error))
        return
    except Exception as error:
        pipe.send(f"A reward file fails to load:\n{users_traceback(error)}")
        return
    pipe.send(signatures)
    loop = asyncio.new_event_loop()  # one for all calls: async clients stay bound to their first
    if is_async:
        arguments = (pipe, rewards, loop, setup.settings.reward_timeout)
        threading.Thread(target=_start_calls_as_they_come, args=arguments, daemon=True).start()
        loop.run_forever()
    while True:
        number, spec, request = pipe.recv()
        pipe.send((number, _call(rewards[spec], request, loop)))


def _call(reward: RewardFunction, request: RewardRequest, loop: asyncio.AbstractEventLoop) -> CallResult:
    absent = AbsentEnvironments()
    result: CallResult
    try:
        returned = reward.call(request, absent.for_reward(reward))
        if inspect.isawaitable(returned):
            returned = loop.run_until_complete(returned)
        result = reward.outcomes(returned, len(request.completions))
    except Exception as error:
        result = CallFailure.raised(error)
    return NEEDS_ENVIRONMENTS if absent.was_read else result  # even if the reward has caught the error


def _start_calls_as_they_come(
    pipe: Connection, rewards: dict[str, RewardFunction], loop: asyncio.AbstractEventLoop, timeout: float
) -> None:
    async def answer(number: int, spec: str, request: RewardRequest) -> None:
        pipe.send((number, await _call_async(rewards[spec], request, timeout)))

    while True:
        asyncio.run_coroutine_threadsafe(answer(*pipe.recv()), loop)


async def _call_async(reward: RewardFunction, request: RewardRequest, timeout: float) -> CallResult:
    timeout *= request.timeouts_allowed
    limit = asyncio.timeout(timeout)
    absent = AbsentEnvironments()
    result: CallResult
    try:
        async with limit:
            returned = await reward.call(request, absent.for_reward(reward))
        result = reward.outcomes(returned, len(request.completions))
    except Exception as error:
        result = CallFailure.overrun(timeout) if limit.expired() else CallFailure.raised(error)
    return NEEDS_ENVIRONMENTS if absent.was_read else result
