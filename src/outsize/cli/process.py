"""A command's process: its garbage, its place among ranks, and its end."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import NoReturn

from outsize.distributed.rank_info import shared_rank_info
from outsize.options import Options


@contextlib.contextmanager
def lasting() -> Iterator[None]:
    """Hides what is made here from the garbage collector, whose walks through torch take a third of a plan's time."""
    gc.disable()
    try:
        yield
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def lead_or_follow(options: Options) -> Options:
    """Under torchrun, rank 0 carries out the command, and the others take its orders until it ends."""
    if not (place := shared_rank_info(options.ranks, by_default=True)):
        return options
    if place.rank:
        from outsize.distributed.worker_main import follow

        follow(place)
    return replace(options, ranks=place.world_size)


def exit_now(code: int) -> NoReturn:
    """At once: nothing is left to clean up, and unloading torch would take a second."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)


def interrupt(*_: object) -> NoReturn:
    """A raised KeyboardInterrupt could be swallowed by a library, or wait for a thread."""
    if os.isatty(2):
        os.write(2, b"\x1b[?25h\n")  # a progress bar may have hidden the cursor
    os._exit(130)
