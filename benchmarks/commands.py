"""Runs outsize's commands in a child process, with the flags that every benchmark gives them."""

import sys
import tempfile
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from benchmarks import measure
from benchmarks.measure import WORDS, Run

Flags = Sequence[object]

ON_CPU = ("--device", "cpu")
ON_GPU = ("--device", "cuda")
ONE_GIB = ("--ram", "1GiB")
NO_DRAFT = ("--draft", "none")  # Made-up prompts repeat, so n-gram drafts would flatter them.
_GREEDY_TO_THE_END = ("--ignore-eos", "--temperature", 0, *NO_DRAFT)


def outsize(*words: object, cold: Sequence[Path] = (), python: str = sys.executable) -> Run:
    """Run any of outsize's commands with --json."""
    return measure.run([python, "-m", "outsize", *words, "--json"], cold=cold)


def doctor() -> Any:
    """Return outsize's description of this machine."""
    return outsize("doctor").output


def plan(model: object, flags: Flags, *, python: str = sys.executable) -> Any:
    """Return the JSON of `outsize plan`."""
    return outsize("plan", model, *flags, python=python).output


def generate(
    model: object,
    flags: Flags,
    *,
    prompt_tokens: int,
    new_tokens: int,
    cold: Sequence[Path] = (),
    python: str = sys.executable,
) -> Run:
    """Run one answer to a made-up prompt. It is greedy, unless `flags` say otherwise."""
    prompt = "".join(f" {word}" for word in islice(cycle(WORDS), prompt_tokens))
    answer = ["--raw", "--max-new-tokens", new_tokens, *_GREEDY_TO_THE_END]
    return outsize("run", model, prompt, *answer, *flags, cold=cold, python=python)


def batch(
    model: object,
    flags: Flags,
    *,
    num_rows: int,
    prompt_tokens: int,
    new_tokens: int,
    cold: Sequence[Path] = (),
) -> Run:
    """Run a batch of synthetic prompts, and throw its answers away."""
    prompts = ["--synthetic", num_rows, "--prompt-tokens", prompt_tokens]
    answers = ["--max-new-tokens", new_tokens, *_GREEDY_TO_THE_END]
    with tempfile.TemporaryDirectory() as folder:
        output = ["-o", Path(folder) / "out.jsonl"]
        return outsize("batch", model, *prompts, *answers, *output, *flags, cold=cold)


def train(
    model: Path,
    flags: Flags,
    *,
    num_rows: int,
    seq_len: int,
    num_steps: int,
    work_folder: Path,
    is_cold: bool = False,
) -> Run:
    """Train on synthetic rows. All that this writes goes under `work_folder`, and is removed."""
    data = ["--synthetic", num_rows * num_steps, "--seq-len", seq_len]
    steps = ["--batch", num_rows, "--steps", num_steps]
    with tempfile.TemporaryDirectory(dir=work_folder) as name:
        folder = Path(name)
        outputs = ["--out", folder / "out", "--scratch", folder / "scratch"]
        cold = [folder, model] if is_cold else []
        return outsize("train", model, *data, *steps, *outputs, *flags, cold=cold)


def require_kept_to_plan(run: Run) -> Run:
    """Return `run`, or end the benchmark if it took more RAM than it had planned."""
    if not run.kept_to_plan:
        raise SystemExit(f"outsize passed its plan: {run}")
    return run
