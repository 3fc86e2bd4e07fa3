"""What a command does to its own process: garbage collection, its part among ranks, and exiting."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import NoReturn

from outsize.distributed.rank_info import shared_rank_info
from outsize.errors import OutsizeError
from outsize.options import Options
from outsize.utils.import_caches import caching_dataclass_methods
from outsize.utils.quick_imports import defer_unused_imports, load_torch_in_parallel

INTERRUPTED_EXIT_CODE = 130  # As in a shell, it is 128 plus the number of SIGINT.
STDERR_FD = 2  # A signal handler writes straight to this, since buffered streams are not reentrant.

_SHOW_CURSOR = b"\x1b[?25h"


@contextlib.contextmanager
def importing_quickly() -> Iterator[None]:
    """Speed up the block, which imports torch and transformers.

    The garbage collector never walks what exists after it, which would take a third of a plan.
    """
    gc.disable()
    try:
        with caching_dataclass_methods():
            load_torch_in_parallel()
            yield
    finally:
        gc.freeze()
        gc.enable()


def lead_or_follow(options: Options) -> Options:
    """Return the options for carrying out the command, with `ranks` as torchrun has set it.

    Under torchrun only rank 0 returns. The other ranks serve it, and exit when it ends.
    """
    defer_unused_imports()
    rank_info = shared_rank_info(options.ranks, by_default=True)
    if not rank_info:
        return options
    if rank_info.rank != 0:
        from outsize.distributed.worker_main import follow

        follow(rank_info)
    return replace(options, ranks=rank_info.world_size)


def exit_now(exit_code: int) -> NoReturn:
    """Flush the output, and end the process at once.

    Nothing is left to clean up by then, and unloading torch would take a second.
    """
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, OutsizeError):
            stream.flush()
    os._exit(exit_code)


def exit_on_interrupt(*_: object) -> NoReturn:
    """Handle SIGINT by ending the process.

    A raised KeyboardInterrupt could be swallowed by a library, or wait for a thread.
    """
    if os.isatty(STDERR_FD):
        os.write(STDERR_FD, _SHOW_CURSOR + b"\n")  # A progress bar may have hidden the cursor.
    os._exit(INTERRUPTED_EXIT_CODE)
