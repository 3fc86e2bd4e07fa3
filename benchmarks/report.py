"""Prints results as the Markdown tables of docs/benchmarks.md."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NoReturn, Self

from benchmarks import checkpoints, commands
from benchmarks.measure import MiB, Run


@dataclass(frozen=True)
class Measurement:
    """One program's rate in one case, and its peak RAM if it has one."""

    rate: float
    peak_bytes: int | None = None

    @classmethod
    def of_prefill(cls, run: Run) -> Self:
        """Measure how fast an answer's prompt was read."""
        return cls(run.prefill_rate, run.peak_bytes)

    @classmethod
    def of_decode(cls, run: Run) -> Self:
        """Measure how fast an answer was written."""
        return cls(run.decode_rate, run.peak_bytes)

    @classmethod
    def of_batch(cls, run: Run) -> Self:
        """Measure how fast a whole batch was answered."""
        return cls(run.batch_rate, run.peak_bytes)

    def describe(self, unit: str) -> str:
        """Return the text of a table's cell."""
        text = f"{self.rate:.3g} {unit}"
        if self.peak_bytes:
            text += f", {self.peak_bytes / MiB:,.0f} MiB"
        return text


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """outsize beside one peer, in one round of one case."""

    case: str
    peer: str
    ours: Measurement
    theirs: Measurement
    target_ratio: float
    unit: str = "tokens/s"

    @property
    def ratio(self) -> float:
        """Return our rate over the peer's."""
        return self.ours.rate / self.theirs.rate

    def log(self) -> None:
        """Show the two rates at once, since the table comes only at the end."""
        log(f"{self.case}, {self.peer}: {self.ours.rate:.3g} / {self.theirs.rate:.3g}")


def log(message: str) -> None:
    """Print a line of progress, apart from the tables."""
    print(message, file=sys.stderr)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table."""
    rule = ["---"] * len(header)
    for row in (header, rule, *rows):
        cells = " | ".join(str(cell) for cell in row)
        print(f"| {cells} |")
    print(flush=True)


def print_comparisons(comparisons: Iterable[Comparison], model: str = checkpoints.MODEL) -> None:
    """Print the machine, and then a row for each case and peer, from the median of its rounds."""
    machine = commands.doctor()
    processor = f"{machine['cpu']['name']}, {machine['threads']} threads, {machine['kernels']}"
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    print(f"{model} on {processor}\n{versions}\n")

    rounds: dict[tuple[str, str], list[Comparison]] = {}
    for comparison in comparisons:
        rounds.setdefault((comparison.case, comparison.peer), []).append(comparison)
    header = ("Case", "outsize, and its peak", "Peer", "Peer, and its peak", "Ratio", "Target")
    print_table(header, [_median_row(own_rounds) for own_rounds in rounds.values()])


def _median_row(rounds: Sequence[Comparison]) -> list[str]:
    rounds = sorted(rounds, key=lambda comparison: comparison.ratio)
    median = rounds[(len(rounds) - 1) // 2]
    ratio = f"**{median.ratio:.2f}x**"
    if len(rounds) > 1:
        ratio += f" ({rounds[0].ratio:.2f} to {rounds[-1].ratio:.2f})"
    target = f"{median.target_ratio:g}x"
    if median.ratio < median.target_ratio:
        target += ", missed"
    ours = median.ours.describe(median.unit)
    theirs = median.theirs.describe(median.unit)
    return [median.case, ours, median.peer, theirs, ratio, target]


def exit_with(checks_passed: Sequence[bool]) -> NoReturn:
    """Exit with 0 if every check passed, and with 1 if not."""
    sys.exit(0 if all(checks_passed) else 1)
