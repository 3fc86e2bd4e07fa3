"""Generation on two CPU ranks: batch throughput beside one rank, and the host's peak."""

import argparse
import json
import os
import subprocess
import sys

import psutil

from benchmarks import jobs, measure
from benchmarks.measure import MiB, batch_rate
from benchmarks.speed import Row, Side, print_rows

_ROWS, _PROMPT_TOKENS, _NEW_TOKENS = 32, 16, 16
_SPLITS = "pipeline", "tensor"


def speed(rounds: int) -> bool:
    """Resident, with one thread for each rank."""

    def side(*flags: object) -> Side:
        result = measure.outsize_batch(
            folder, _ROWS, _PROMPT_TOKENS, _NEW_TOKENS, "--device", "cpu", *flags
        )
        return Side(batch_rate(result), result.output["measured_peak"]["ram"])

    folder, cases = measure.model_folder(), {split: list[Row]() for split in _SPLITS}
    for _ in range(rounds):
        alone = side("--ranks", 1, "--ram", "6GiB")
        for split, rows in cases.items():
            ours = side("--ranks", 2, "--parallel", split, "--ram", "6GiB")
            rows.append(Row(f"2 ranks, {split}", "1 rank", "tokens/s", 1.5, ours, alone).logged())
    print_rows(list(cases.values()))
    return True


def bounds(_: int) -> bool:
    command = (
        "-m",
        "outsize",
        "run",
        str(measure.model_folder()),
        "Why is the sky blue?",
        "--max-new-tokens",
        "12",
    )
    command += "--temperature", "0", "--device", "cpu", "--json"

    def spawned(split: str) -> list[psutil.Popen]:
        flags = "--ranks", "2", "--parallel", split, "--ram", "1.5GiB"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return [psutil.Popen([sys.executable, *command, *flags], text=True, **pipes)]

    cases = {
        f"`--ranks 2 --parallel {split} --ram 1.5GiB`": lambda split=split: spawned(split)
        for split in _SPLITS
    }
    cases["Two torchrun nodes, `--ram 1GiB` each"] = lambda: jobs.torchrun(
        2, 1, *command, "--ram", "1GiB"
    )
    rows = []
    for name, start in cases.items():
        peak_bytes = jobs.watch(hosts := start())
        result = json.loads(jobs.finish(hosts))
        rows.append(
            (
                name,
                len(hosts) * result["planned_peak"]["ram"] // MiB,
                peak_bytes // MiB,
                result["text"],
            )
        )
    measure.print_table(("Case", "Planned, MiB", "Measured, MiB", "Answer"), rows)
    return all(measured <= planned for _, planned, measured, _ in rows)


def main() -> None:
    parts = {part.__name__: part for part in (speed, bounds)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    arguments, os.environ["OMP_NUM_THREADS"] = parser.parse_args(), "1"
    sys.exit(not all([parts[name](arguments.rounds) for name in arguments.only]))  # noqa: C419  (every part runs)


if __name__ == "__main__":
    main()
