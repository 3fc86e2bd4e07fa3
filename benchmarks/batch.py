"""Compares `outsize batch` and a long prompt with peers on the CPU.

There is one round, since each case takes minutes.
"""

import argparse
from pathlib import Path

from benchmarks import checkpoints, commands, measure, peers, report
from benchmarks.commands import ON_CPU, ONE_GIB, Flags
from benchmarks.measure import GiB, MiB, Run
from benchmarks.report import Comparison, Measurement

_NUM_ROWS = 64
_PROMPT_TOKENS = 128
_NEW_TOKENS = 32
_LONG_PROMPT_TOKENS = 8000
_MAX_ACCELERATE_ROWS = 10
# Without direct I/O, the page cache would keep the scratch file.
_COLD = (*ON_CPU, *ONE_GIB, "--io", "direct")


def compare_cold(folder: Path) -> Comparison:
    """Answer a batch in 1 GiB. Accelerate runs one of its batches, as each would take as long."""
    their_rows = _max_accelerate_rows(folder)
    theirs = peers.generate(
        "accelerate",
        folder,
        _accelerate_flags(their_rows),
        prompt_tokens=_PROMPT_TOKENS,
        new_tokens=_NEW_TOKENS,
        cold=[folder, peers.SCRATCH],
    )
    their_seconds = theirs.output["prefill_seconds"] + theirs.output["decode_seconds"]
    ours = _run_batch(folder, _COLD, cold=[folder])
    return Comparison(
        case="64 prompts at 1 GiB, cold",
        peer=f"Accelerate, {their_rows} rows at once",
        ours=Measurement.of_batch(ours),
        theirs=Measurement(their_rows * _NEW_TOKENS / their_seconds, theirs.peak_bytes),
        target_ratio=3.5,
    )


def compare_resident(folder: Path) -> Comparison:
    """Answer a batch with all the weights in RAM, beside llama.cpp."""
    theirs = peers.llama_batched_bench(
        peers.install_llama_cpp(folder),
        num_threads=commands.doctor()["threads"],
        num_rows=_NUM_ROWS,
        prompt_tokens=_PROMPT_TOKENS,
        new_tokens=_NEW_TOKENS,
    )
    their_seconds = theirs.output["t"]
    ours = _run_batch(folder, [*ON_CPU, "--ram", "8GiB"], cold=[])
    return Comparison(
        case="64 prompts, resident",
        peer="llama.cpp",
        ours=Measurement.of_batch(ours),
        theirs=Measurement(_NUM_ROWS * _NEW_TOKENS / their_seconds, theirs.peak_bytes),
        target_ratio=0.9,
    )


def compare_long_prompt(folder: Path) -> Comparison:
    """Read a long prompt in 1 GiB, beside Accelerate with all the RAM that it wants."""
    measure.warm([folder])
    theirs = peers.generate(
        "accelerate", folder, ["--ram", "20GiB"], prompt_tokens=_LONG_PROMPT_TOKENS, new_tokens=1
    )
    ours = commands.generate(
        folder, _COLD, prompt_tokens=_LONG_PROMPT_TOKENS, new_tokens=4, cold=[folder]
    )
    commands.require_kept_to_plan(ours)
    return Comparison(
        case="prefill of 8,000 at 1 GiB, cold",
        peer="Accelerate with no limit",
        ours=Measurement.of_prefill(ours),
        theirs=Measurement.of_prefill(theirs),
        target_ratio=1,
    )


def compare_many_rows(folder: Path) -> Comparison:
    """Check that ten times as many prompts are answered at the same rate."""

    def measure_rows(num_rows: int) -> Measurement:
        run = commands.batch(
            folder, _COLD, num_rows=num_rows, prompt_tokens=6, new_tokens=2, cold=[folder]
        )
        return Measurement.of_batch(commands.require_kept_to_plan(run))

    few = measure_rows(100)
    many = measure_rows(1000)
    return Comparison(
        case="1,000 short prompts at 1 GiB, cold",
        peer="outsize with 100",
        ours=many,
        theirs=few,
        target_ratio=0.9,
    )


def _run_batch(folder: Path, flags: Flags, *, cold: list[Path]) -> Run:
    run = commands.batch(
        folder,
        flags,
        num_rows=_NUM_ROWS,
        prompt_tokens=_PROMPT_TOKENS,
        new_tokens=_NEW_TOKENS,
        cold=cold,
    )
    return commands.require_kept_to_plan(run)


def _accelerate_flags(num_rows: int) -> Flags:
    """More rows gain it far more than resident weights do, so the weights get the least."""
    return ["--ram", "200MiB", "--rows", num_rows]


def _max_accelerate_rows(folder: Path) -> int:
    """Return the largest batch with which Accelerate's peak stays in 1 GiB."""
    for num_rows in range(_MAX_ACCELERATE_ROWS, 0, -1):
        trial = peers.generate(
            "accelerate",
            folder,
            _accelerate_flags(num_rows),
            prompt_tokens=_PROMPT_TOKENS + _NEW_TOKENS // 2,
            new_tokens=2,
        )
        report.log(f"Accelerate with {num_rows} rows: {trial.peak_bytes // MiB} MiB")
        if trial.peak_bytes <= GiB:
            return num_rows
    raise SystemExit("Accelerate does not fit in 1 GiB with this build of torch.")


def main() -> None:
    """Run the cases that the command line asks for, and print their table."""
    cases = {
        "cold": compare_cold,
        "resident": compare_resident,
        "long": compare_long_prompt,
        "rows": compare_many_rows,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    arguments = parser.parse_args()

    peers.install_packages()
    folder = checkpoints.download()
    comparisons = []
    try:
        for name in arguments.only:
            comparison = cases[name](folder)
            comparison.log()
            comparisons.append(comparison)
    finally:
        peers.clear_scratch()
    report.print_comparisons(comparisons)


if __name__ == "__main__":
    main()
