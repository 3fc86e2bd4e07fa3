"""`outsize batch` and a long prompt, beside peers on the CPU. One round, since each case takes minutes."""

import argparse
import shutil
import sys
from collections.abc import Iterator

from benchmarks import measure, peers
from benchmarks.measure import MiB, Run, batch_rate, prefill_rate
from benchmarks.speed import Row, Side, print_rows

_ROWS, _PROMPT_TOKENS, _NEW_TOKENS = 64, 128, 32
_MIN_WEIGHTS = "--ram", "200MiB"
_COLD = (
    "--device",
    "cpu",
    "--ram",
    "1GiB",
    "--io",
    "direct",
)  # direct, or the page cache would keep the scratch file


def _checked(result: Run) -> Run:
    if result.peak_bytes > result.output["planned_peak"]["ram"]:
        raise SystemExit(f"outsize passed its plan: {result}")
    return result


def _accelerate_rows() -> int:
    """The largest batch whose peak stays in 1 GiB. Rows pay far more than resident weights, so those get the least."""
    for rows in range(10, 0, -1):
        flags = *_MIN_WEIGHTS, "--rows", rows
        trial = peers.torch_peer(
            "accelerate", measure.model_folder(), _PROMPT_TOKENS + _NEW_TOKENS // 2, 2, *flags
        )
        print(f"Accelerate with {rows} rows: {trial.peak_bytes // MiB} MiB", file=sys.stderr)
        if trial.peak_bytes <= 1024 * MiB:
            return rows
    raise SystemExit("Accelerate does not fit in 1 GiB with this build of torch.")


def cold() -> Iterator[Row]:
    """Accelerate runs one of its batches, since each of the others would take as long."""
    folder, rows = measure.model_folder(), _accelerate_rows()
    flags, folders = (*_MIN_WEIGHTS, "--rows", rows), [folder, peers.HOME / "scratch"]
    theirs = peers.torch_peer(
        "accelerate", folder, _PROMPT_TOKENS, _NEW_TOKENS, *flags, cold=folders
    )
    rate = rows * _NEW_TOKENS / (theirs.output["prefill_seconds"] + theirs.output["decode_seconds"])
    ours = _checked(
        measure.outsize_batch(folder, _ROWS, _PROMPT_TOKENS, _NEW_TOKENS, *_COLD, cold=[folder])
    )
    sides = Side(batch_rate(ours), ours.peak_bytes), Side(rate, theirs.peak_bytes)
    yield Row(
        "64 prompts at 1 GiB, cold", f"Accelerate, {rows} rows at once", "tokens/s", 3.5, *sides
    )


def resident() -> Iterator[Row]:
    folder = measure.model_folder()
    tools = peers.install_llama_cpp(folder)
    theirs = peers.llama_batched_bench(
        tools, measure.machine()["threads"], _ROWS, _PROMPT_TOKENS, _NEW_TOKENS
    )
    ours = _checked(
        measure.outsize_batch(
            folder, _ROWS, _PROMPT_TOKENS, _NEW_TOKENS, "--device", "cpu", "--ram", "8GiB"
        )
    )
    sides = (
        Side(batch_rate(ours), ours.peak_bytes),
        Side(_ROWS * _NEW_TOKENS / theirs.output["t"], theirs.peak_bytes),
    )
    yield Row("64 prompts, resident", "llama.cpp", "tokens/s", 0.9, *sides)


def long() -> Iterator[Row]:
    folder = measure.model_folder()
    measure.warm([folder])
    theirs = peers.torch_peer("accelerate", folder, 8000, 1, "--ram", "20GiB")
    ours = _checked(measure.outsize(folder, 8000, 4, *_COLD, cold=[folder]))
    sides = (Side(prefill_rate(result), result.peak_bytes) for result in (ours, theirs))
    yield Row("prefill of 8,000 at 1 GiB, cold", "Accelerate with no limit", "tokens/s", 1, *sides)


def rows() -> Iterator[Row]:
    folder = measure.model_folder()
    few, many = (
        _checked(measure.outsize_batch(folder, count, 6, 2, *_COLD, cold=[folder]))
        for count in (100, 1000)
    )
    sides = (Side(batch_rate(result), result.peak_bytes) for result in (many, few))
    yield Row("1,000 short prompts at 1 GiB, cold", "outsize with 100", "tokens/s", 0.9, *sides)


def main() -> None:
    cases = {case.__name__: case for case in (cold, resident, long, rows)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    peers.install_packages()
    try:
        found = [[row.logged()] for name in parser.parse_args().only for row in cases[name]()]
    finally:
        shutil.rmtree(peers.HOME / "scratch", ignore_errors=True)
    print_rows(found)


if __name__ == "__main__":
    main()
