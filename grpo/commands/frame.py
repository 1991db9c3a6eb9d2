"""What every program has in common: a quiet terminal, and one clear error from one rank."""

import errno
import os
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from grpo.flags import Parser
from grpo.run.console import Console
from grpo.run.output import Output
from megatron_bridge.errors import UserError

STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM)

Program = Callable[[dict[str, Any], Output, Console], None]


def run(parser: Parser, argv: Sequence[str] | None, program: Program) -> NoReturn:
    """Exit status 0, 2 for a mistake that the user can put right, and 1 for anything else."""
    rank, output, console, status = int(os.environ.get("RANK", 0)), None, None, 0
    # Tensor and context parallelism overlap communication by this, and it is read when CUDA starts.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    try:
        flags = parser.read(argv)
        output = Output()
        console = Console(output.out, speaks=rank == 0)
        program(flags, output, console)
    except KeyboardInterrupt:
        status = 130
    except Exception as error:
        status, text = _explain(error, rank, output)
        if console:
            console.close()
        if rank and status == 2 and not (output and output.error_file):
            # Most likely rank 0 has found the same, and torchrun will end this rank once that has spoken.
            time.sleep(10 + 2 * int(os.environ.get("LOCAL_RANK", 0)))
        if output is None or output.first_to_fail(text):
            print(f"error: {text}", file=output.err if output else sys.stderr, flush=True)
    if output:
        output.flush()
    os._exit(status)  # the libraries' exit handlers wait for each other, and for ranks that are gone


def _explain(error: Exception, rank: int, output: Output | None) -> tuple[int, str]:
    if isinstance(error, UserError):
        return 2, str(error)
    if isinstance(error, OSError) and error.errno in STORAGE_ERRORS:
        return 2, (
            f"{error.filename or 'A file'} can't be written or read ({error.strerror}). Checkpoints are untouched. "
            "Free some space or mend the permissions, then start the same command again."
        )
    log = f"\nIts log is {output.log}" if output and output.log else ""
    return 1, f"Rank {rank} failed.\n{''.join(traceback.format_exception(error)).rstrip()}{log}"
