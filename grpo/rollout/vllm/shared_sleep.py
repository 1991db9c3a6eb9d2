"""Letting the engine fall asleep on a GPU that another process uses too, as a reward may."""

from typing import Any

from vllm.v1.worker.gpu_worker import Worker

from megatron_bridge import patch

_stock_sleep = Worker.sleep


def _sleep(worker: Any, level: int = 1) -> None:
    try:
        _stock_sleep(worker, level)
    except AssertionError as error:  # that check comes last, so the engine is asleep
        if "Memory usage increased after sleeping" not in str(error):
            raise


SLEEP_IGNORES_OTHER_PROCESSES = patch.Patch(
    f"{Worker.__module__}:Worker",
    "sleep",
    _sleep,
    "it asserts that the whole card has more free memory afterwards, whatever other processes have taken meanwhile",
)
