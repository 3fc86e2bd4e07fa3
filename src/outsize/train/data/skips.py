"""Says which rows were skipped: the first few by place, then how many, and nothing twice."""

from outsize.train.data.source import InvalidRecord
from outsize.utils.reporter import Reporter

_MAX_SHOWN = 5


class Skips:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._said, self._shown = reporter, set[str](), set[str]()
        self._is_full = False
        self.first = ""

    def warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._reporter.warn(message)

    def report(self, bad: InvalidRecord) -> None:
        if self._is_full:
            return
        message = f"Skipped {bad.place()}: {bad.problem}"
        self.first = self.first or message
        self._shown.add(message)
        self._is_full = len(self._shown) > _MAX_SHOWN
        self.warn_once(
            "More rows are skipped. They are counted when all the data is read."
            if self._is_full
            else message
        )

    def tally(self) -> "Tally":
        return Tally(self)


class Tally:
    """Counts the skips of one reading of all the data."""

    def __init__(self, skips: Skips) -> None:
        self._skips, self._count = skips, 0

    def __call__(self, bad: InvalidRecord) -> None:
        self._count += 1
        self._skips.report(bad)

    def finish(self) -> None:
        if self._count > _MAX_SHOWN:
            self._skips.warn_once(f"Skipped {self._count:,} rows of the data in all.")
