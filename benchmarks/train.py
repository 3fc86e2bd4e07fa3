"""Measures training on the CPU: its speed, its peaks, and many ranks on one machine."""

import argparse
import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import checkpoints, commands, jobs, measure, peers, report
from benchmarks.checkpoints import GPT2, MODEL, SMALL_MODEL, SMALLEST_MODEL
from benchmarks.commands import ON_CPU, ONE_GIB, Flags
from benchmarks.measure import MiB, Run
from benchmarks.report import Comparison, Measurement

_OPT_100M = checkpoints.OPT_6_7B | {
    "dtype": "float32",
    "hidden_size": 768,
    "word_embed_proj_dim": 768,
    "ffn_dim": 3072,
    "num_hidden_layers": 14,
    "num_attention_heads": 12,
    "vocab_size": 4096,
}
_NUM_NODES = 2
_RANKS_PER_NODE = 8
_MAX_SECONDS_TO_END = 60
_NUM_LOADING_RANKS = 4


def compare_speed(work_folder: Path, num_rounds: int) -> bool:
    """Train in 1 GiB beside plain PyTorch, and return whether the last round kept to its plan."""
    folder = checkpoints.download(SMALL_MODEL)
    num_rows = 4
    seq_len = 512
    num_steps = 4
    plain_command = [sys.executable, peers.TORCH_TRAINER, folder, num_rows, seq_len, num_steps]
    if commands.doctor()["kernels"] != "avx512bf16":
        plain_command.append("--float32")  # Without those instructions, autocast only slows it.

    comparisons = []
    for _ in range(num_rounds):
        ours = commands.train(
            folder,
            [*ON_CPU, *ONE_GIB],
            num_rows=num_rows,
            seq_len=seq_len,
            num_steps=num_steps,
            work_folder=work_folder,
            is_cold=True,
        )
        theirs = measure.run(plain_command)
        comparison = Comparison(
            case="Full AdamW, 4 x 512, cold",
            peer="PyTorch, checkpointing",
            ours=_measurement_of(ours),
            theirs=_measurement_of(theirs),
            target_ratio=0.9,
        )
        comparison.log()
        comparisons.append(comparison)
    report.print_comparisons(comparisons, SMALL_MODEL)
    return ours.kept_to_plan


def compare_hybrid_lora(work_folder: Path, num_rounds: int) -> bool:
    """Adapt the hybrid mixture in 1.5 GiB beside PEFT with no limit, which needs up to 20 GiB."""
    folder = peers.save_wide_model("hybrid")
    num_rows = 4
    seq_len = 512
    num_steps = 3
    lora = ["--lora", 16]
    peer_command = [
        sys.executable,
        peers.TORCH_TRAINER,
        folder,
        num_rows,
        seq_len,
        num_steps,
        *lora,
    ]
    if commands.doctor()["kernels"] != "avx512bf16":
        peer_command.append("--float32")

    comparisons = []
    for _ in range(num_rounds):
        ours = commands.train(
            folder,
            [*ON_CPU, *lora, "--ram", "1.5GiB"],
            num_rows=num_rows,
            seq_len=seq_len,
            num_steps=num_steps,
            work_folder=work_folder,
            is_cold=True,
        )
        comparison = Comparison(
            case="LoRA, 4 x 512, at 1.5 GiB, cold",
            peer="PEFT",
            ours=_measurement_of(ours),
            theirs=_measurement_of(measure.run(peer_command)),
            target_ratio=0.9,
        )
        comparison.log()
        comparisons.append(comparison)
    report.print_comparisons(comparisons, "hybrid")
    return ours.kept_to_plan


def _measurement_of(run: Run) -> Measurement:
    return Measurement(run.output["tokens_per_second"], run.peak_bytes)


@dataclass(frozen=True)
class _BoundsCase:
    """A training job whose peak is checked."""

    model: str
    num_rows: int
    seq_len: int
    flags: Flags


def check_bounds(work_folder: Path) -> bool:
    """Train for two steps in several ways, and return whether each kept to its plan."""
    plan = commands.plan(checkpoints.download(SMALL_MODEL), ["--job", "train", *ON_CPU])
    min_ram = f"{plan['minimum']['ram'] // MiB}MiB"
    from_scratch = ["--from-scratch", "--dtype", "float32"]
    cases = [
        _BoundsCase(SMALL_MODEL, num_rows=2, seq_len=512, flags=["--ram", min_ram]),
        _BoundsCase(SMALL_MODEL, num_rows=4, seq_len=512, flags=ONE_GIB),
        _BoundsCase(SMALL_MODEL, num_rows=1, seq_len=2048, flags=["--ram", "1536MiB"]),
        _BoundsCase(SMALL_MODEL, num_rows=2, seq_len=256, flags=[*ONE_GIB, *from_scratch]),
        _BoundsCase(GPT2, num_rows=2, seq_len=512, flags=ONE_GIB),
        _BoundsCase(MODEL, num_rows=1, seq_len=512, flags=[*ONE_GIB, "--lora", 16]),
        _BoundsCase(SMALL_MODEL, num_rows=2, seq_len=256, flags=["--ram", "8GiB", "--ranks", 2]),
    ]
    rows = []
    all_hold = True
    for case in cases:
        run = commands.train(
            checkpoints.download(case.model),
            [*ON_CPU, *case.flags],
            num_rows=case.num_rows,
            seq_len=case.seq_len,
            num_steps=2,
            work_folder=work_folder,
        )
        # The kernel's figure is for one process, and outsize's own is for all its ranks.
        has_ranks = "--ranks" in case.flags
        peak_bytes = run.output["measured_peak"]["ram"] if has_ranks else run.peak_bytes
        all_hold &= peak_bytes <= run.planned_bytes
        row = [
            f"{_short_name(case.model)}, {case.num_rows} x {case.seq_len:,}",
            " ".join(measure.as_strings(case.flags)),
            run.planned_bytes // MiB,
            peak_bytes // MiB,
            f"{peak_bytes / run.planned_bytes:.0%}",
        ]
        rows.append(row)
    header = ("Model and step", "Flags", "Planned, MiB", "Measured, MiB", "Of the plan")
    report.print_table(header, rows)
    return all_hold


def check_many_ranks(work_folder: Path) -> bool:
    """Return whether 16 ranks keep to their plan, and all end soon after one is killed."""
    (work_folder / "config.json").write_text(json.dumps(_OPT_100M))
    launchers = _start_many_ranks(work_folder, num_steps=2)
    peak_bytes = jobs.watch_peak_bytes(launchers)
    planned_bytes = _NUM_NODES * json.loads(jobs.finish(launchers))["planned_peak"]["ram"]

    # The same job goes on, and a rank is killed once it has taken a further step.
    metrics = work_folder / "out/metrics.jsonl"
    launchers = _start_many_ranks(work_folder, num_steps=50)
    jobs.watch_peak_bytes(launchers, until=lambda: metrics.read_text().count("\n") > 2)
    ranks = [rank for launcher in launchers for rank in launcher.children()]
    killed_at = time.perf_counter()
    ranks[-1].kill()
    outputs = [launcher.communicate() for launcher in launchers]
    seconds_to_end = time.perf_counter() - killed_at
    num_orphans = sum(rank.is_running() for rank in ranks)

    header = (
        "2 x 8 ranks: planned, MiB",
        "Measured, MiB",
        "Seconds to end after a kill",
        "Orphans",
    )
    row = [planned_bytes // MiB, peak_bytes // MiB, f"{seconds_to_end:.1f}", num_orphans]
    report.print_table(header, [row])
    for _, stderr in outputs:
        for line in stderr.splitlines():
            if line.startswith("error:"):
                print(line)
    print()
    return peak_bytes <= planned_bytes and seconds_to_end < _MAX_SECONDS_TO_END and num_orphans == 0


def _start_many_ranks(folder: Path, num_steps: int) -> list[psutil.Popen]:
    train = ["-m", "outsize", "train", folder, "--from-scratch", "--out", folder / "out"]
    sizes = ["--synthetic", 64, "--batch", 16, "--seq-len", 128, "--steps", num_steps]
    arguments = [*train, *sizes, *ON_CPU, "--ram", "5GiB", "--json"]
    return jobs.start_torchrun(arguments, num_nodes=_NUM_NODES, ranks_per_node=_RANKS_PER_NODE)


def compare_loading() -> bool:
    """Print the host's peak until every rank has its float32 weights. There is nothing to fail."""
    rows = []
    for model in (SMALLEST_MODEL, SMALL_MODEL):
        folder = checkpoints.download(model)
        our_bytes = _peak_while_loading(folder, "--only-shard")
        their_bytes = _peak_while_loading(folder, "--only-load")
        copy_bytes = 2 * (folder / "model.safetensors").stat().st_size  # The file has 16 bits.
        bytes_per_rank = (our_bytes - copy_bytes) / _NUM_LOADING_RANKS
        row = [
            _short_name(model),
            copy_bytes // MiB,
            our_bytes // MiB,
            f"{bytes_per_rank / MiB:.0f}",
            their_bytes // MiB,
        ]
        rows.append(row)
    header = ("4 ranks, MiB", "One copy", "outsize", "Beyond it, a rank", "A load in every rank")
    report.print_table(header, rows)
    return True


def _peak_while_loading(folder: Path, flag: str) -> int:
    rows_tokens_and_steps = [4, 64, 1]
    arguments = [peers.TORCH_TRAINER, folder, *rows_tokens_and_steps, flag]
    launchers = jobs.start_torchrun(arguments, num_nodes=1, ranks_per_node=_NUM_LOADING_RANKS)
    peak_bytes = jobs.watch_peak_bytes(launchers)
    jobs.finish(launchers)
    return peak_bytes


def _short_name(model: str) -> str:
    _owner, name = model.split("/")
    return name


def main() -> None:
    """Run the parts that the command line asks for, and exit with 1 if any of them fails."""
    names = ["speed", "hybrid", "bounds", "ranks", "loading"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    parts = {
        "speed": lambda work_folder: compare_speed(work_folder, arguments.rounds),
        "hybrid": lambda work_folder: compare_hybrid_lora(work_folder, arguments.rounds),
        "bounds": check_bounds,
        "ranks": check_many_ranks,
        "loading": lambda _: compare_loading(),
    }
    checks_passed = []
    for name in arguments.only:
        with peers.temporary_folder() as work_folder:
            checks_passed.append(parts[name](work_folder))
    report.exit_with(checks_passed)


if __name__ == "__main__":
    main()
