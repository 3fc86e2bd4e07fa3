"""Warns of the records that are skipped: the first few one by one, and then only their number."""

from outsize.train.data.documents import InvalidRecord
from outsize.utils.reporter import Reporter

_MAX_SHOWN = 5


class SkipLog:
    """The warnings about one dataset. Each is given once, though every epoch meets its cause."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._warnings: set[str] = set()
        self._skip_messages: set[str] = set()
        self.first_message = ""
        """The warning about the first record that was skipped, if any was."""

    def warn_once(self, message: str) -> None:
        """Give a warning, unless it has been given before."""
        if message not in self._warnings:
            self._warnings.add(message)
            self._reporter.warn(message)

    def report(self, record: InvalidRecord) -> None:
        """Say where a skipped record is and what is wrong with it, unless enough were shown."""
        if len(self._skip_messages) > _MAX_SHOWN:
            return
        message = f"Skipped {record.location()}: {record.problem}"
        if not self.first_message:
            self.first_message = message
        self._skip_messages.add(message)
        if len(self._skip_messages) > _MAX_SHOWN:
            self.warn_once("More rows are skipped. They are counted when all the data is read.")
        else:
            self.warn_once(message)


class SkipCounter:
    """Counts the records that one reading of all the data skips."""

    def __init__(self, log: SkipLog) -> None:
        self._log = log
        self._num_skipped = 0

    def report(self, record: InvalidRecord) -> None:
        """Count a skipped record, and pass it on to the log."""
        self._num_skipped += 1
        self._log.report(record)

    def report_total(self) -> None:
        """Say how many records were skipped, if they were too many to show one by one."""
        if self._num_skipped > _MAX_SHOWN:
            self._log.warn_once(f"Skipped {self._num_skipped:,} rows of the data in all.")
