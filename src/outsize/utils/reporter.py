"""How the library tells its caller about long steps and surprises."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[float], None]


class Reporter:
    """Shows no progress, and logs warnings. The command line draws bars instead."""

    def warn(self, message: str) -> None:
        logging.getLogger("outsize").warning(message)

    def give_up(self, message: str, exit_code: int) -> None:
        """Another thread calls it when the job has failed, and the thread that would raise that is stuck."""
        logging.getLogger("outsize").error(message)

    @contextmanager
    def phase(self, label: str) -> Iterator[None]:
        """A step of unknown length."""
        yield

    @contextmanager
    def progress(self, label: str, total: int, unit: str = "bytes") -> Iterator[Advance]:
        """Yields a function that adds to the amount done."""
        yield lambda amount: None
