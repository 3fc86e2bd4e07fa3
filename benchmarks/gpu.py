"""Runs the tests that need a GPU, and then compares outsize with its peers there.

It works offline, on random weights. Each part but h2o should take under ten minutes. Accelerate
has to be importable, or in .peers/packages.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import checkpoints, commands, gpu_train, peers, report
from benchmarks.commands import ON_GPU, Flags
from benchmarks.measure import WORDS, MiB, Run

# The model has 15 GiB. Each part is named after the slowest tier that its weights reach.
_BUDGETS: dict[str, Flags] = {
    "resident": (),
    "ram": ("--vram", "6GiB", "--ram", "16GiB"),
    "disk": ("--vram", "6GiB", "--ram", "6GiB"),
}
_PROMPT_TOKENS = 512
_NEW_TOKENS = 12
_RESIDENT_NEW_TOKENS = 128  # Twelve would be over in a fifth of a second.
_ACCELERATE_MARGIN_MIB = 1024

# What H2O's repository logged for its largest job, on an A100 of 80 GB.
_H2O_TOKENS_PER_SECOND = 1161
_H2O_VRAM_GIB = 75.7


def _accelerate_limits(folder: Path, budget: Flags) -> Flags:
    """Give Accelerate the weights that our plan keeps in each tier, as it counts only those."""
    lengths = ["--prompt-tokens", _PROMPT_TOKENS, "--max-new-tokens", _NEW_TOKENS]
    plan = commands.plan(folder, [*ON_GPU, *budget, *lengths])
    weights = {part["tier"]: part["bytes"] for part in plan["parts"] if part["name"] == "weights"}
    vram_mib = weights["vram"] // MiB + _ACCELERATE_MARGIN_MIB
    ram_mib = weights.get("ram", 0) // MiB + _ACCELERATE_MARGIN_MIB
    return ["--vram", f"{vram_mib}MiB", "--ram", f"{ram_mib}MiB"]


def _compare_one_answer(part: str, folder: Path) -> bool:
    """Print one budget's table, and return whether outsize kept to its plan."""
    budget = _BUDGETS[part]
    is_resident = part == "resident"
    cold = [folder, peers.SCRATCH] if part == "disk" else []
    new_tokens = _RESIDENT_NEW_TOKENS if is_resident else _NEW_TOKENS
    ours = commands.generate(
        folder, [*ON_GPU, *budget], prompt_tokens=_PROMPT_TOKENS, new_tokens=new_tokens, cold=cold
    )

    peer = "transformers" if is_resident else "accelerate"
    limits = () if is_resident else _accelerate_limits(folder, budget)
    theirs = peers.generate(
        peer,
        folder,
        [*ON_GPU, *limits],
        prompt_tokens=_PROMPT_TOKENS,
        new_tokens=new_tokens,
        cold=cold,
    )

    rows = [
        _rate_row("prefill", ours.prefill_rate, theirs.prefill_rate),
        _rate_row("decode", ours.decode_rate, theirs.decode_rate),
        _ram_row(ours, their_mib=theirs.peak_bytes // MiB),
        _vram_row(ours, their_mib=theirs.output["vram"] // MiB),
    ]
    report.print_table((part, "outsize", peer, ""), rows)
    return ours.kept_to_plan and ours.kept_to_vram_plan


def _compare_with_h2o() -> bool:
    """Run the job that H2O published, and return whether outsize kept to its plan."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(checkpoints.OPT_6_7B))
        flags = [*ON_GPU, "--random-weights", "--context", 4096, "--kv-keep", 0.4]
        ours = commands.batch(folder, flags, num_rows=64, prompt_tokens=2048, new_tokens=2048)
    rows = [
        ("tokens/s", f"{ours.batch_rate:,.0f}", f"{_H2O_TOKENS_PER_SECOND:,}", ""),
        _ram_row(ours, their_mib=""),
        _vram_row(ours, their_mib=round(_H2O_VRAM_GIB * 1024)),
    ]
    report.print_table(("OPT-6.7B, 64 x (2,048 + 2,048)", "outsize", "H2O, as published", ""), rows)
    return ours.kept_to_plan and ours.kept_to_vram_plan


def _rate_row(phase: str, our_rate: float, their_rate: float) -> tuple[object, ...]:
    ratio = our_rate / their_rate
    return f"{phase}, tokens/s", f"{our_rate:.3g}", f"{their_rate:.3g}", f"{ratio:.2f}x"


def _ram_row(ours: Run, their_mib: int | str) -> tuple[object, ...]:
    return "RAM, MiB", ours.peak_bytes // MiB, their_mib, f"planned {ours.planned_bytes // MiB}"


def _vram_row(ours: Run, their_mib: int) -> tuple[object, ...]:
    planned_mib = ours.planned_vram_bytes // MiB
    return "VRAM, MiB", ours.peak_vram_bytes // MiB, their_mib, f"planned {planned_mib}"


def main() -> None:
    """Run the parts that the command line asks for, and exit with 1 if any of them fails."""
    all_parts = ["tests", *_BUDGETS, "h2o", "train"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=all_parts, default=all_parts)
    parts = parser.parse_args().only
    if not commands.doctor()["gpu"]:
        raise SystemExit("There is no GPU that this torch can use.")

    checks_passed = []
    if "tests" in parts:
        exit_code = subprocess.call([sys.executable, "-m", "pytest", "-q", "-m", "gpu"])
        checks_passed.append(exit_code == 0)
    budget_parts = [part for part in parts if part in _BUDGETS]
    if budget_parts:
        with peers.temporary_folder() as folder:
            checkpoints.write_random_llama(folder, checkpoints.LLAMA_3_8B)
            checkpoints.write_word_tokenizer(folder, WORDS)
            checks_passed += [_compare_one_answer(part, folder) for part in budget_parts]
    if "h2o" in parts:
        checks_passed.append(_compare_with_h2o())
    if "train" in parts:
        checks_passed.append(gpu_train.compare())
    report.exit_with(checks_passed)


if __name__ == "__main__":
    main()
