"""Measures outsize on a GPU, beside its peers there and beside the card's own bandwidth.

It works offline, on random weights. gpu_check.py runs every part but h2o, which needs 80 GB.
Accelerate has to be importable, or in .peers/packages.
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

_QUANTIZED_NEW_TOKENS = 512
_Q4_K_M_TOKEN_BYTES = 4.62e9  # All of the file but its embedding is read for each token.
_CUBLAS_BANDWIDTH_SHARE = 0.9  # This is assumed of the product that `doctor` times.
_MIN_BANDWIDTH_SHARE = 0.6
_MIXTURE_VRAM_GIB = (8, 12)
_FREE_MARGIN_MIB = 512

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


def _warm_answer(model: Path, flags: Flags) -> Run:
    """Run an answer twice, since the first run compiles and checks the kernels."""
    for new_tokens in (_NEW_TOKENS, _QUANTIZED_NEW_TOKENS):
        run = commands.generate(
            model, [*ON_GPU, *flags], prompt_tokens=_PROMPT_TOKENS, new_tokens=new_tokens
        )
    return run


def _compare_with_bandwidth() -> bool:
    """Decode with a resident Q4_K_M 8B, and return whether it was fast and kept to its plan."""
    with peers.temporary_folder() as folder:
        # This is a process of its own, since it imports torch.
        command = [sys.executable, "-m", "benchmarks.hollow_models", "q4_k_m", str(folder)]
        subprocess.run(command, check=True)
        checkpoints.write_word_tokenizer(folder, WORDS)
        ours = _warm_answer(folder / "model.gguf", ["--tokenizer", folder])
    bandwidth = commands.doctor()["gpu"]["memory_rate"] / _CUBLAS_BANDWIDTH_SHARE
    limit = bandwidth / _Q4_K_M_TOKEN_BYTES
    rows = [_rate_row("decode", ours.decode_rate, limit), _vram_row(ours, their_mib="")]
    report.print_table(("Llama-3-8B in Q4_K_M", "outsize", "the card's bandwidth", ""), rows)
    is_fast = ours.decode_rate >= _MIN_BANDWIDTH_SHARE * limit
    return is_fast and ours.kept_to_plan and ours.kept_to_vram_plan


def _measure_mixture() -> bool:
    """Run a 4-bit Qwen3-30B-A3B that does not fit, and return whether it kept to its plans."""
    runs = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(checkpoints.QWEN3_30B_A3B))
        checkpoints.write_word_tokenizer(folder, WORDS)
        card_bytes = commands.doctor()["gpu"]["free_bytes"]
        for vram_gib in _MIXTURE_VRAM_GIB:
            vram_mib = min(vram_gib * 1024, card_bytes // MiB - _FREE_MARGIN_MIB)
            flags = ["--random-weights", "--quantize", "int4", "--vram", f"{vram_mib}MiB"]
            runs[vram_mib] = _warm_answer(folder, flags)
    rows = [
        (vram_mib, f"{run.prefill_rate:.3g}", f"{run.decode_rate:.3g}", run.peak_vram_bytes // MiB)
        for vram_mib, run in runs.items()
    ]
    report.print_table(("--vram, MiB", "prefill, tokens/s", "decode, tokens/s", "peak, MiB"), rows)
    return all(run.kept_to_plan and run.kept_to_vram_plan for run in runs.values())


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


def _vram_row(ours: Run, their_mib: int | str) -> tuple[object, ...]:
    planned_mib = ours.planned_vram_bytes // MiB
    return "VRAM, MiB", ours.peak_vram_bytes // MiB, their_mib, f"planned {planned_mib}"


def main() -> None:
    """Run the parts that the command line asks for, and exit with 1 if any of them fails."""
    all_parts = ["q4_k_m", "mixture", *_BUDGETS, "h2o", "train"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=all_parts, default=all_parts)
    parts = parser.parse_args().only
    if not commands.doctor()["gpu"]:
        raise SystemExit("There is no GPU that this torch can use.")

    checks_passed = []
    if "q4_k_m" in parts:
        checks_passed.append(_compare_with_bandwidth())
    if "mixture" in parts:
        checks_passed.append(_measure_mixture())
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
