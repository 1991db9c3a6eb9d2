"""How a command ends: the message and the exit status for an error, and leaving the process."""

import contextlib
import errno
import os
import tempfile
import traceback
import weakref
from typing import NoReturn

from grpo.config.secrets import without_secrets
from megatron_bridge.errors import UserError, printable

STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM)
FAILURE_STATUS = 1
USER_ERROR_STATUS = 2
INTERRUPTED_STATUS = 130


def explain(error: BaseException, rank: int) -> tuple[int, str]:
    """Return the exit status and the message."""
    if isinstance(error, UserError):
        return USER_ERROR_STATUS, printable(without_secrets(str(error)))
    if isinstance(error, OSError) and error.errno == errno.ENAMETOOLONG:
        text = f"{error.filename!s:.80}... is too long for a path. Check the flag that has it."
        return USER_ERROR_STATUS, printable(text)
    if isinstance(error, OSError) and error.errno in STORAGE_ERRORS:
        return USER_ERROR_STATUS, printable(
            f"{error.filename or 'A file'} can't be written or read ({error.strerror}). Checkpoints are untouched. "
            "Free some space or mend the permissions, then start the same command again."
        )
    trace = without_secrets("".join(traceback.format_exception(error)).rstrip())
    return FAILURE_STATUS, printable(f"Rank {rank} failed.\n{trace}")


def exit_now(status: int) -> NoReturn:
    """Leave without the libraries' exit handlers, which wait for each other and for ranks that are gone.

    Of those handlers, only the ones that delete a temporary folder are run. Python has no public list of them.
    """
    try:
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            owner, *_ = finalizer.peek() or [None]
            if isinstance(owner, tempfile.TemporaryDirectory):
                with contextlib.suppress(OSError):
                    owner.cleanup()
    finally:
        os._exit(status)
