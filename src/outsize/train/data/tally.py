"""Counts the records that are kept, cut and skipped, and stops a job that would skip too many."""

from dataclasses import dataclass

from outsize.errors import InputError
from outsize.train.data.documents import Document, InvalidRecord, TextDocument
from outsize.train.data.encoding import Example
from outsize.utils.reporter import Reporter

MAX_SKIPPED_SHARE = 0.05
"""The share of the records that may be unusable. A single record always may."""

_MAX_SHOWN = 5


@dataclass
class Tally:
    """What became of the records of a file, or of all the data. A text file's are its lines."""

    name: str
    num_kept: int = 0
    num_cut: int = 0
    """How many of those that are kept are longer than a row."""
    num_skipped: int = 0
    first_skipped: InvalidRecord | None = None
    damage: InvalidRecord | None = None
    """The record past which a file could not be read, if there is one."""

    def add(self, document: Document, result: Example | InvalidRecord | None) -> None:
        """Count a document. Its `result` is None if it was found sound without tokenizing it."""
        num_records = document.num_records if isinstance(document, TextDocument) else 1
        if isinstance(result, InvalidRecord):
            self.num_skipped += max(1, num_records)
            self.first_skipped = self.first_skipped or result
            if result.ends_file:
                self.damage = self.damage or result
            return
        self.num_kept += num_records
        if result:
            self.num_cut += result.is_cut

    def require_usable(self) -> None:
        """Raise `InputError` if a file is damaged, or if too many records are skipped."""
        if self.damage:
            raise InputError(
                f"Cannot read {self.damage.location()}: {self.damage.problem} "
                "Mend the file, or save it as JSON Lines, where a mistake costs only its line."
            )
        num_records = self.num_kept + self.num_skipped
        if self.first_skipped and self.num_skipped > max(1, MAX_SKIPPED_SHARE * num_records):
            raise InputError(
                f"{self.num_skipped:,} of {num_records:,} records in {self.name} cannot be used, "
                f"and at most {MAX_SKIPPED_SHARE:.0%} may be skipped. "
                f"The first is {self.first_skipped.location()}: {self.first_skipped.problem}"
            )

    def nothing_to_train_on(self) -> InputError:
        """Return the error for data that gives no row."""
        cause = f" {_skip_message(self.first_skipped)}" if self.first_skipped else ""
        return InputError(f"{self.name} has nothing to train on.{cause}")


class DataWarnings:
    """The warnings about one dataset. Each is given once, though every epoch meets its cause."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._given: set[str] = set()
        self._skip_messages: set[str] = set()
        self._notices: set[str] = set()

    def report(self, document: Document, result: Example | InvalidRecord | None) -> None:
        """Say where a record is skipped or loses something, unless enough like it were shown."""
        if isinstance(result, InvalidRecord):
            self._report_skip(result)
        elif result:
            for notice in result.notices:
                if notice not in self._notices and hasattr(document, "location"):
                    self._notices.add(notice)
                    self._warn_once(f"{notice} The first is {document.location()}.")

    def report_total(self, tally: Tally) -> None:
        """Say how many records were skipped, if they were too many to show one by one."""
        if tally.num_skipped > _MAX_SHOWN:
            self._warn_once(f"Skipped {tally.num_skipped:,} records of the data in all.")

    def _report_skip(self, record: InvalidRecord) -> None:
        if len(self._skip_messages) > _MAX_SHOWN:
            return
        message = _skip_message(record)
        self._skip_messages.add(message)
        if len(self._skip_messages) > _MAX_SHOWN:
            message = "More records are skipped. They are counted when all the data is read."
        self._warn_once(message)

    def _warn_once(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            self._reporter.warn(message)


def _skip_message(record: InvalidRecord) -> str:
    return f"Skipped {record.location()}: {record.problem}"
