"""Generates on two CPU ranks, for a batch's speed beside one rank's and for the host's peak."""

import argparse
import json
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import checkpoints, commands, jobs, report
from benchmarks.commands import ON_CPU, Flags
from benchmarks.measure import MiB
from benchmarks.report import Comparison, Measurement

_SPLITS = ("pipeline", "tensor")


def compare_speed(folder: Path, num_rounds: int) -> None:
    """Answer a batch with all the weights in RAM, on one rank and then split over two."""
    comparisons = []
    for _ in range(num_rounds):
        one_rank = _measure_batch(folder, ["--ranks", 1])
        for split in _SPLITS:
            comparison = Comparison(
                case=f"2 ranks, {split}",
                peer="1 rank",
                ours=_measure_batch(folder, ["--ranks", 2, "--parallel", split]),
                theirs=one_rank,
                target_ratio=1.5,
            )
            comparison.log()
            comparisons.append(comparison)
    report.print_comparisons(comparisons)


def _measure_batch(folder: Path, flags: Flags) -> Measurement:
    flags = [*ON_CPU, *flags, "--ram", "6GiB"]
    run = commands.batch(folder, flags, num_rows=32, prompt_tokens=16, new_tokens=16)
    # The kernel's figure is for one process, and outsize's own is for all its ranks.
    return Measurement(run.batch_rate, run.output["measured_peak"]["ram"])


def check_bounds(folder: Path) -> bool:
    """Stream one answer in each way of starting ranks, and return whether all kept to the plan."""
    rows = []
    all_hold = True
    for case, launchers in _start_each_job(folder):
        peak_mib = jobs.watch_peak_bytes(launchers) // MiB
        result = json.loads(jobs.finish(launchers))
        planned_mib = len(launchers) * result["planned_peak"]["ram"] // MiB  # A plan is one node's.
        rows.append([case, planned_mib, peak_mib, result["text"]])
        all_hold &= peak_mib <= planned_mib
    report.print_table(("Case", "Planned, MiB", "Measured, MiB", "Answer"), rows)
    return all_hold


def _start_each_job(folder: Path) -> Iterator[tuple[str, list[psutil.Popen]]]:
    """Start one job at a time, and yield its name and each of its nodes' launchers."""
    answer = ["Why is the sky blue?", "--max-new-tokens", 12, "--temperature", 0]
    command = ["-m", "outsize", "run", folder, *answer, *ON_CPU, "--json"]
    for split in _SPLITS:
        flags = f"--ranks 2 --parallel {split} --ram 1.5GiB"
        yield f"`{flags}`", [jobs.start_python([*command, *flags.split()])]
    launchers = jobs.start_torchrun([*command, "--ram", "1GiB"], num_nodes=2, ranks_per_node=1)
    yield "Two torchrun nodes, `--ram 1GiB` each", launchers


def main() -> None:
    """Run the parts that the command line asks for, and exit with 1 if a bound does not hold."""
    parts = ["speed", "bounds"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    os.environ["OMP_NUM_THREADS"] = "1"  # Each rank gets one thread, even if it is the only rank.
    folder = checkpoints.download()
    checks_passed = []
    for part in arguments.only:
        if part == "speed":
            compare_speed(folder, arguments.rounds)
        else:
            checks_passed.append(check_bounds(folder))
    report.exit_with(checks_passed)


if __name__ == "__main__":
    main()
