"""The GPU check's training part: a model with 16.4 GiB of state, given less and less memory."""

import sys
import tempfile
from pathlib import Path

from benchmarks import checkpoints, measure, peers
from benchmarks.measure import MiB

_SIZES = 32, 2048, 4  # rows, tokens and steps
_BUDGETS = {
    "all in VRAM": (),
    "--vram 8GiB": ("--vram", "8GiB"),
    "--vram 8GiB --ram 8GiB": ("--vram", "8GiB", "--ram", "8GiB"),
}


def compare() -> bool:
    """Whether every peak was within its plan."""
    peers.HOME.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=peers.HOME) as name:
        checkpoints.write_random_llama(folder := Path(name), checkpoints.LLAMA_1B)
        flags = "--device", "cuda", "--ranks", 1
        runs = {
            case: measure.outsize_train(folder, *_SIZES, *flags, *own, home=peers.HOME)
            for case, own in _BUDGETS.items()
        }
        plain = measure.run(
            [
                sys.executable,
                Path(__file__).with_name("torch_trainer.py"),
                folder,
                *_SIZES,
                "--device",
                "cuda",
            ]
        )
    resident, rows, holds = runs["all in VRAM"].output["tokens_per_second"], [], True
    for case, result in runs.items():
        rate, planned = result.output["tokens_per_second"], result.output["planned_peak"]
        peaks = (
            (result.output["measured_peak"]["vram"][0], planned["vram"][0]),
            (result.peak_bytes, planned["ram"]),
        )
        rows.append(
            (
                case,
                f"{rate:,.0f}",
                f"{rate / resident:.2f}x",
                *(f"{a // MiB:,} of {b // MiB:,}" for a, b in peaks),
            )
        )
        holds &= all(measured <= most for measured, most in peaks)
    rate, peaks = plain.output["tokens_per_second"], (plain.output["vram"], plain.peak_bytes)
    rows.append(
        (
            "plain PyTorch",
            f"{rate:,.0f}",
            f"{rate / resident:.2f}x",
            *(f"{n // MiB:,}" for n in peaks),
        )
    )
    measure.print_table(
        ("Training", "tokens/s", "of resident", "VRAM of planned, MiB", "RAM of planned, MiB"), rows
    )
    return holds
