"""Calling users' code so that what blocks delays no other episode. This runs in a worker process."""

import asyncio
import dis
import functools
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import CodeType
from typing import Any


class OwnThread:
    """One for each episode, started when it is first needed. So an environment may keep a sqlite connection."""

    def __init__(self) -> None:
        self.executor = ThreadPoolExecutor(1, "episode")
        self.calls_under_way = 0

    async def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Code that awaits runs on the process's one event loop, since async clients stay bound to their first."""
        if inspect.iscoroutinefunction(function) and _awaits(getattr(function, "__code__", None)):
            return await function(*arguments, **keywords)
        self.calls_under_way += 1
        running = self.executor.submit(_call_in_thread, functools.partial(function, *arguments, **keywords))
        try:
            result = await asyncio.wrap_future(running)
        finally:
            if running.done():  # one that was cancelled here may still run there
                self.calls_under_way -= 1
        if inspect.isawaitable(result):
            return await result
        return result

    def close(self) -> None:
        self.executor.shutdown(wait=False, cancel_futures=True)


def _call_in_thread(function: Callable[[], Any]) -> Any:
    try:
        result = function()
    except StopIteration as error:  # which a future can't carry
        raise RuntimeError("StopIteration") from error
    if inspect.iscoroutine(result) and not _awaits(result.cr_code):  # async in name only
        return asyncio.run(result)
    return result


@functools.cache
def _awaits(code: CodeType | None) -> bool:
    return code is not None and any(instruction.opname == "SEND" for instruction in dis.get_instructions(code))
