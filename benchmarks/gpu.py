"""The GPU check: the tests that need a GPU, then outsize beside its peers. Offline, and on random weights.

Each part but h2o should take under ten minutes. Accelerate has to be importable, or in .peers/packages.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import checkpoints, gpu_train, measure, peers
from benchmarks.measure import MiB, decode_rate, prefill_rate

# For a model of 15 GiB: (VRAM, RAM) in GiB, or None for all there is.
_BUDGETS = {"resident": (None, None), "ram": (6, 16), "disk": (6, 6)}
_PROMPT_TOKENS, _NEW_TOKENS = 512, 12
_RESIDENT_NEW_TOKENS = 128  # twelve would be over in a fifth of a second


def _peer_limits(folder: Path, budget: tuple[str, ...]) -> tuple[str, ...]:
    """Accelerate's limits count weights alone, so it gets as many bytes of weights as the plan kept in each tier."""
    lengths = "--prompt-tokens", _PROMPT_TOKENS, "--max-new-tokens", _NEW_TOKENS
    plan = measure.run(
        [
            sys.executable,
            "-m",
            "outsize",
            "plan",
            folder,
            "--device",
            "cuda",
            *budget,
            *lengths,
            "--json",
        ]
    )
    kept = {"ram": 0} | {
        p["tier"]: p["bytes"] for p in plan.output["parts"] if p["name"] == "weights"
    }
    return "--vram", f"{kept['vram'] // MiB + 1024}MiB", "--ram", f"{kept['ram'] // MiB + 1024}MiB"


def _compare(part: str, folder: Path) -> bool:
    vram, ram = _BUDGETS[part]
    budget = ("--vram", f"{vram}GiB", "--ram", f"{ram}GiB") if vram else ()
    cold = [folder, peers.HOME / "scratch"] if part == "disk" else []
    lengths = _PROMPT_TOKENS, _NEW_TOKENS if vram else _RESIDENT_NEW_TOKENS
    ours = measure.outsize(folder, *lengths, "--device", "cuda", *budget, cold=cold)
    limits = _peer_limits(folder, budget) if vram else ()
    peer = "accelerate" if vram else "transformers"
    theirs = peers.torch_peer(peer, folder, *lengths, "--device", "cuda", *limits, cold=cold)

    planned, measured = ours.output["planned_peak"], ours.output["measured_peak"]
    rates = [
        (name, rate(ours), rate(theirs))
        for name, rate in (("prefill", prefill_rate), ("decode", decode_rate))
    ]
    rows: list[tuple[object, ...]] = [
        (f"{name}, tokens/s", f"{a:.3g}", f"{b:.3g}", f"{a / b:.2f}x") for name, a, b in rates
    ]
    rows.append(
        (
            "RAM, MiB",
            ours.peak_bytes // MiB,
            theirs.peak_bytes // MiB,
            f"planned {planned['ram'] // MiB}",
        )
    )
    rows.append(
        (
            "VRAM, MiB",
            measured["vram"][0] // MiB,
            theirs.output["vram"] // MiB,
            f"planned {planned['vram'][0] // MiB}",
        )
    )
    measure.print_table((part, "outsize", peer, ""), rows)
    return bool(ours.peak_bytes <= planned["ram"] and measured["vram"][0] <= planned["vram"][0])


def _large_batch() -> bool:
    """The job that H2O's repository logged at 1,161 tokens/s and 75.7 GiB, on an A100 of 80 GB."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(checkpoints.OPT_6_7B))
        flags = "--device", "cuda", "--random-weights", "--context", 4096, "--kv-keep", 0.4
        result = measure.outsize_batch(folder, 64, 2048, 2048, *flags)
    planned, measured = result.output["planned_peak"], result.output["measured_peak"]
    rows = [
        ("tokens/s", f"{measure.batch_rate(result):,.0f}", "1,161", ""),
        ("RAM, MiB", result.peak_bytes // MiB, "", f"planned {planned['ram'] // MiB}"),
        (
            "VRAM, MiB",
            measured["vram"][0] // MiB,
            round(75.7 * 1024),
            f"planned {planned['vram'][0] // MiB}",
        ),
    ]
    measure.print_table(
        ("OPT-6.7B, 64 x (2,048 + 2,048)", "outsize", "H2O, as published", ""), rows
    )
    return bool(result.peak_bytes <= planned["ram"] and measured["vram"][0] <= planned["vram"][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["tests", *_BUDGETS, "h2o", "train"]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parts = parser.parse_args().only
    if not measure.machine()["gpu"]:
        raise SystemExit("There is no GPU that this torch can use.")
    passed = (
        "tests" not in parts
        or subprocess.call([sys.executable, "-m", "pytest", "-q", "-m", "gpu"]) == 0
    )
    if comparisons := [part for part in parts if part in _BUDGETS]:
        peers.HOME.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=peers.HOME) as folder:
            checkpoints.write_random_llama(Path(folder), checkpoints.LLAMA_3_8B)
            checkpoints.write_word_tokenizer(Path(folder), measure.WORDS)
            passed &= all([_compare(part, Path(folder)) for part in comparisons])  # noqa: C419  (every part runs)
    passed &= "h2o" not in parts or _large_batch()
    passed &= "train" not in parts or gpu_train.compare()
    sys.exit(not passed)


if __name__ == "__main__":
    main()
