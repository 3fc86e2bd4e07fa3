"""Checks from outside that peak <= planned <= budget, and that the plan is tight.

A plan is tight if it is over the peak by at most 48 MiB or 3%.
"""

import argparse
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks import checkpoints, commands, peers, report
from benchmarks.commands import ON_CPU, ONE_GIB
from benchmarks.measure import WORDS, GiB, MiB, Run

_NEW_TOKENS = 8
_MAX_SLACK_BYTES = 48 * MiB
_MAX_SLACK_SHARE = 0.03
_BUDGET_ERROR_EXIT_CODE = 3
_LARGE_MODELS = {
    "13B, random": checkpoints.LLAMA_2_13B,
    "70B's width, 2 layers, random": checkpoints.LLAMA_3_70B_TWO_LAYERS,
}


@dataclass(frozen=True)
class _Case:
    """One job in one budget."""

    name: str
    budget_bytes: int
    run: Run | None
    """It is None if the job was rightly refused."""

    @property
    def holds(self) -> bool:
        """Return whether the job kept to its plan, and that plan was tight and in the budget."""
        if self.run is None:
            return True
        planned_bytes = self.run.planned_bytes
        slack_bytes = planned_bytes - self.run.peak_bytes
        max_slack_bytes = max(_MAX_SLACK_BYTES, _MAX_SLACK_SHARE * planned_bytes)
        return 0 <= slack_bytes <= max_slack_bytes and planned_bytes <= self.budget_bytes

    def row(self) -> list[object]:
        """Return its row of the table."""
        budget_mib = self.budget_bytes // MiB
        if self.run is None:
            return [self.name, budget_mib, "", "", "refused: under the minimum"]
        planned_mib = self.run.planned_bytes // MiB
        peak_mib = self.run.peak_bytes // MiB
        return [self.name, budget_mib, planned_mib, peak_mib, "yes" if self.holds else "NO"]


def _real_model(python: str) -> Iterator[_Case]:
    """Run a short and a long prompt, in the least RAM that `plan` states and in two budgets."""
    checkpoints.download()
    for prompt_tokens in (32, 2048):
        lengths = ["--prompt-tokens", prompt_tokens, "--max-new-tokens", _NEW_TOKENS]
        plan = commands.plan(checkpoints.MODEL, [*lengths, *ON_CPU], python=python)
        min_ram_bytes = plan["minimum"]["ram"]
        for budget_bytes in (min_ram_bytes, GiB, 2 * GiB):
            try:
                run = commands.generate(
                    checkpoints.MODEL,
                    ["--ram", f"{budget_bytes}B", *ON_CPU],
                    prompt_tokens=prompt_tokens,
                    new_tokens=_NEW_TOKENS,
                    python=python,
                )
            except subprocess.CalledProcessError as error:
                if error.returncode != _BUDGET_ERROR_EXIT_CODE or budget_bytes >= min_ram_bytes:
                    raise
                run = None
            yield _Case(f"SmolLM2-1.7B, {prompt_tokens:,} tokens", budget_bytes, run)


def _large_models(python: str) -> Iterator[_Case]:
    """Run random models of many times the budget."""
    peers.HOME.mkdir(exist_ok=True)
    if shutil.disk_usage(peers.HOME).free < 32 * GiB:
        raise SystemExit(f"The large checkpoints need 32 GiB free in {peers.HOME}.")
    for name, config in _LARGE_MODELS.items():
        with peers.temporary_folder() as folder:
            checkpoints.write_random_llama(folder, config)
            checkpoints.write_word_tokenizer(folder, WORDS)
            run = commands.generate(
                folder, [*ONE_GIB, *ON_CPU], prompt_tokens=32, new_tokens=3, python=python
            )
        yield _Case(f"{name}, 32 tokens", GiB, run)


def main() -> None:
    """Print the table, and exit with 1 if a bound does not hold."""
    parts = {"real": _real_model, "large": _large_models}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--python",
        default=sys.executable,
        help="an interpreter with outsize and another torch build",
    )
    parser.add_argument(
        "--only", choices=parts, help="the large checkpoints take 26 GB of disk for a while"
    )
    arguments = parser.parse_args()

    names = [arguments.only] if arguments.only else list(parts)
    cases = []
    for name in names:
        for case in parts[name](arguments.python):
            print(*case.row(), file=sys.stderr)
            cases.append(case)
    header = ("Case", "Budget, MiB", "Planned", "Measured", "Holds")
    report.print_table(header, [case.row() for case in cases])
    report.exit_with([case.holds for case in cases])


if __name__ == "__main__":
    main()
