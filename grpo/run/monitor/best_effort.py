"""Work that only watches a run, and so must never end it."""

import logging
from types import TracebackType

log = logging.getLogger(__name__)


class BestEffort:
    """A context manager that turns the first error inside it into a warning, and ignores later ones."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.has_warned = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _trace: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        if not self.has_warned:
            self.has_warned = True
            log.warning("Writing to %s failed (%s: %.200s). The run goes on.", self.name, type(error).__name__, error)
        return True
