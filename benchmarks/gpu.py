"""The GPU check: the tests that need a GPU, then outsize beside Accelerate. Offline, and on random weights.

Each part takes under ten minutes. Accelerate has to be importable, or in .peers/packages.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import checkpoints, measure, peers
from benchmarks.measure import MiB, decode_rate, prefill_rate

# For a model of 15 GiB: (VRAM, RAM) in GiB, or None for all there is.
_BUDGETS = {"resident": (None, None), "ram": (6, 16), "disk": (6, 6)}
_PROMPT_TOKENS, _NEW_TOKENS = 512, 12


def _compare(part: str, folder: Path) -> bool:
    vram, ram = _BUDGETS[part]
    budget = ("--vram", f"{vram}GiB", "--ram", f"{ram}GiB") if vram else ()
    cold = [folder, peers.HOME / "scratch"] if part == "disk" else []
    ours = measure.outsize(folder, _PROMPT_TOKENS, _NEW_TOKENS, "--device", "cuda", *budget, cold=cold)
    # Accelerate's limits count weights alone, so it gets as many bytes of weights as the plan kept in each tier.
    lengths = "--prompt-tokens", _PROMPT_TOKENS, "--max-new-tokens", _NEW_TOKENS
    plan = measure.run(
        [sys.executable, "-m", "outsize", "plan", folder, "--device", "cuda", *budget, *lengths, "--json"]
    )
    kept = {"ram": 0} | {p["tier"]: p["bytes"] for p in plan.output["parts"] if p["name"] == "weights"}
    limits = ("--vram", f"{kept['vram'] // MiB + 1024}MiB", "--ram", f"{kept['ram'] // MiB + 1024}MiB") if vram else ()
    peer = "accelerate" if vram else "transformers"
    theirs = peers.torch_peer(peer, folder, _PROMPT_TOKENS, _NEW_TOKENS, "--device", "cuda", *limits, cold=cold)

    planned, measured = ours.output["planned_peak"], ours.output["measured_peak"]
    rates = [(name, rate(ours), rate(theirs)) for name, rate in (("prefill", prefill_rate), ("decode", decode_rate))]
    rows: list[tuple[object, ...]] = [
        (f"{name}, tokens/s", f"{a:.3g}", f"{b:.3g}", f"{a / b:.2f}x") for name, a, b in rates
    ]
    rows.append(("RAM, MiB", ours.peak_bytes // MiB, theirs.peak_bytes // MiB, f"planned {planned['ram'] // MiB}"))
    rows.append(
        ("VRAM, MiB", measured["vram"][0] // MiB, theirs.output["vram"] // MiB, f"planned {planned['vram'][0] // MiB}")
    )
    measure.print_table((part, "outsize", peer, ""), rows)
    return bool(ours.peak_bytes <= planned["ram"] and measured["vram"][0] <= planned["vram"][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["tests", *_BUDGETS], default=["tests", *_BUDGETS])
    parts = parser.parse_args().only
    if not measure.run([sys.executable, "-m", "outsize", "doctor", "--json"]).output["gpu"]:
        raise SystemExit("There is no GPU that this torch can use.")
    passed = "tests" not in parts or subprocess.call([sys.executable, "-m", "pytest", "-q", "-m", "gpu"]) == 0
    if comparisons := [part for part in parts if part != "tests"]:
        peers.HOME.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=peers.HOME) as folder:
            checkpoints.write_random_llama(Path(folder), checkpoints.LLAMA_3_8B)
            checkpoints.write_word_tokenizer(Path(folder), measure.WORDS)
            passed &= all([_compare(part, Path(folder)) for part in comparisons])  # noqa: C419  (every part runs)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
