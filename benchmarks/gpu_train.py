"""The training part of gpu.py: a model with 16.4 GiB of state, given less and less memory."""

import sys

from benchmarks import checkpoints, commands, measure, peers, report
from benchmarks.commands import ON_GPU, Flags
from benchmarks.measure import MiB, Run

_NUM_ROWS = 32
_SEQ_LEN = 2048
_NUM_STEPS = 4
_RESIDENT = "all in VRAM"
_BUDGETS: dict[str, Flags] = {
    _RESIDENT: (),
    "--vram 8GiB": ("--vram", "8GiB"),
    "--vram 8GiB --ram 8GiB": ("--vram", "8GiB", "--ram", "8GiB"),
}


def compare() -> bool:
    """Print each budget beside plain PyTorch, and return whether every run kept to its plan."""
    runs = {}
    with peers.temporary_folder() as folder:
        checkpoints.write_random_llama(folder, checkpoints.LLAMA_1B)
        for case, budget in _BUDGETS.items():
            runs[case] = commands.train(
                folder,
                [*ON_GPU, "--ranks", 1, *budget],
                num_rows=_NUM_ROWS,
                seq_len=_SEQ_LEN,
                num_steps=_NUM_STEPS,
                work_folder=peers.HOME,
            )
        sizes = [_NUM_ROWS, _SEQ_LEN, _NUM_STEPS]
        plain = measure.run([sys.executable, peers.TORCH_TRAINER, folder, *sizes, *ON_GPU])

    rows = []
    for case, run in runs.items():
        vram = f"{run.peak_vram_bytes // MiB:,} of {run.planned_vram_bytes // MiB:,}"
        ram = f"{run.peak_bytes // MiB:,} of {run.planned_bytes // MiB:,}"
        rows.append([case, *_rate_cells(run, runs[_RESIDENT]), vram, ram])
    vram = f"{plain.output['vram'] // MiB:,}"
    ram = f"{plain.peak_bytes // MiB:,}"
    rows.append(["plain PyTorch", *_rate_cells(plain, runs[_RESIDENT]), vram, ram])
    header = ("Training", "tokens/s", "of resident", "VRAM of planned, MiB", "RAM of planned, MiB")
    report.print_table(header, rows)
    return all(run.kept_to_plan and run.kept_to_vram_plan for run in runs.values())


def _rate_cells(run: Run, resident: Run) -> list[str]:
    rate = run.output["tokens_per_second"]
    ratio = rate / resident.output["tokens_per_second"]
    return [f"{rate:,.0f}", f"{ratio:.2f}x"]
