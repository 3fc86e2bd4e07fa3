"""How the library tells its caller about long steps and surprises."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[float], None]
"""Adds an amount to a progress bar."""


class Reporter:
    """Logs warnings and shows no progress. The command line's subclass draws bars as well."""

    def warn(self, message: str) -> None:
        """Report something surprising that does not stop the job."""
        logging.getLogger("outsize").warning(message)

    def give_up(self, message: str, exit_code: int) -> None:
        """Report that the job has failed, when the thread that would raise the error is stuck.

        It is called from another thread.
        """
        logging.getLogger("outsize").error(message)

    @contextmanager
    def phase(self, label: str) -> Iterator[None]:
        """Show that a step of unknown length is under way."""
        yield

    @contextmanager
    def progress(self, label: str, total: int, unit: str = "bytes") -> Iterator[Advance]:
        """Show a step of known length, and yield a function that adds to the amount done."""
        yield lambda amount: None
