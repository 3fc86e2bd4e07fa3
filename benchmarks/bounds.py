"""Checks from outside that peak <= planned <= budget, and that the plan is over by at most 48 MiB or 3%."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import checkpoints, measure, peers
from benchmarks.measure import MiB, Run

_NEW_TOKENS = 8
_LARGE = {
    "13B, random": checkpoints.LLAMA_2_13B,
    "70B's width, 2 layers, random": checkpoints.LLAMA_3_70B_TWO_LAYERS,
}


def _real_model(python: str) -> Iterator[tuple[str, int, Run | None]]:
    measure.model_folder()
    for prompt_tokens in (32, 2048):
        lengths = "--prompt-tokens", prompt_tokens, "--max-new-tokens", _NEW_TOKENS
        plan = measure.run(
            [python, "-m", "outsize", "plan", measure.MODEL, *lengths, "--device", "cpu", "--json"]
        )
        for budget_bytes in (plan.output["minimum"]["ram"], 1024 * MiB, 2048 * MiB):
            flags = "--ram", f"{budget_bytes}B", "--device", "cpu"
            try:
                result = measure.outsize(
                    measure.MODEL, prompt_tokens, _NEW_TOKENS, *flags, python=python
                )
            except subprocess.CalledProcessError as error:
                if error.returncode != 3 or budget_bytes >= plan.output["minimum"]["ram"]:
                    raise
                result = None
            yield f"SmolLM2-1.7B, {prompt_tokens:,} tokens", budget_bytes, result


def _large_models(python: str) -> Iterator[tuple[str, int, Run | None]]:
    peers.HOME.mkdir(exist_ok=True)
    if shutil.disk_usage(peers.HOME).free < 32 << 30:
        raise SystemExit(f"The large checkpoints need 32 GiB free in {peers.HOME}.")
    for name, config in _LARGE.items():
        with tempfile.TemporaryDirectory(dir=peers.HOME) as folder:
            checkpoints.write_random_llama(Path(folder), config)
            checkpoints.write_word_tokenizer(Path(folder), measure.WORDS)
            flags = "--ram", "1GiB", "--device", "cpu"
            yield (
                f"{name}, 32 tokens",
                1024 * MiB,
                measure.outsize(folder, 32, 3, *flags, python=python),
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--python",
        default=sys.executable,
        help="an interpreter with outsize and another torch build",
    )
    parser.add_argument(
        "--only",
        choices=["real", "large"],
        help="the large checkpoints take 26 GB of disk for a while",
    )
    arguments, table, all_hold = parser.parse_args(), [], True
    for kind, cases in (("real", _real_model), ("large", _large_models)):
        for case, budget_bytes, result in (
            cases(arguments.python) if arguments.only in (None, kind) else ()
        ):
            if result is None:
                table.append((case, budget_bytes // MiB, "", "", "refused: under the minimum"))
                continue
            planned_bytes, peak_bytes = result.output["planned_peak"]["ram"], result.peak_bytes
            tight = planned_bytes - peak_bytes <= max(48 * MiB, 0.03 * planned_bytes)
            holds = peak_bytes <= planned_bytes <= budget_bytes and tight
            all_hold &= holds
            table.append(
                (
                    case,
                    budget_bytes // MiB,
                    planned_bytes // MiB,
                    peak_bytes // MiB,
                    "yes" if holds else "NO",
                )
            )
            print(*table[-1], file=sys.stderr)
    measure.print_table(("Case", "Budget, MiB", "Planned", "Measured", "Holds"), table)
    sys.exit(not all_hold)


if __name__ == "__main__":
    main()
