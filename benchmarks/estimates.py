"""Compares `plan --engine` with runs of transformers on this machine, and published figures."""

import argparse
import json
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks import checkpoints, commands, measure, report
from benchmarks.checkpoints import GPT2, MODEL, SMALL_MODEL, SMALLEST_MODEL
from benchmarks.commands import ON_CPU
from benchmarks.measure import MiB

_MAX_ERROR = 0.1
# This has glibc return freed tensors at once, as a GPU's allocator would reuse them.
_EAGER_MALLOC_ENV = {"MALLOC_MMAP_THRESHOLD_": "65536"}
_VLLM_SETTINGS = ("tensor_ranks", "stages", "context_tokens")


@dataclass(frozen=True)
class _Job:
    """Something to run with plain transformers."""

    model: str
    dtype: str
    num_rows: int
    num_tokens: int
    new_tokens: int | None = None
    """With None, the job trains and does not generate."""

    def describe(self) -> str:
        """Return its cell of the table."""
        size = f"{self.num_rows} x {self.num_tokens:,}"
        return f"{size} + {self.new_tokens}" if self.new_tokens else f"training, {size}"


_JOBS = (
    _Job(MODEL, "bfloat16", num_rows=1, num_tokens=64, new_tokens=8),
    _Job(SMALL_MODEL, "float32", num_rows=8, num_tokens=512, new_tokens=8),
    _Job(SMALLEST_MODEL, "float32", num_rows=2, num_tokens=4096, new_tokens=4),
    _Job(GPT2, "float32", num_rows=16, num_tokens=512, new_tokens=8),
    _Job(SMALLEST_MODEL, "float32", num_rows=2, num_tokens=512),
    _Job(SMALL_MODEL, "float32", num_rows=1, num_tokens=256),
)


def _run_with_transformers(job: _Job, folder: str) -> None:
    """Do a job in this process, which is the child whose peak is being measured."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=job.dtype)
    token_ids = torch.randint(100, 1000, (job.num_rows, job.num_tokens))
    if job.new_tokens:
        model.generate(
            token_ids,
            attention_mask=torch.ones_like(token_ids),
            max_new_tokens=job.new_tokens,
            min_new_tokens=job.new_tokens,
        )
    else:
        optimizer = torch.optim.AdamW(model.train().parameters(), fused=True)
        for _ in range(2):
            model(token_ids, labels=token_ids, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    print("{}")  # The parent expects JSON.


def _measured_bytes(job: _Job, folder: Path) -> int:
    command = [sys.executable, "-m", "benchmarks.estimates", "--child", _JOBS.index(job), folder]
    return measure.run(command, env=_EAGER_MALLOC_ENV).peak_bytes


def _estimated_bytes(job: _Job, folder: Path) -> int:
    flags = ["--engine", "transformers", *ON_CPU, "--dtype", job.dtype, "--batch", job.num_rows]
    if job.new_tokens:
        flags += ["--prompt-tokens", job.num_tokens, "--max-new-tokens", job.new_tokens]
    else:
        flags += ["--job", "train", "--seq-len", job.num_tokens]
    return commands.plan(folder, flags)["planned_peak"]["ram"]


def check_against_runs() -> bool:
    """Print each job's estimate beside its peak, and return whether all are close."""
    rows = []
    errors = []
    for job in _JOBS:
        folder = checkpoints.download(job.model)
        measured_bytes = _measured_bytes(job, folder)
        estimated_bytes = _estimated_bytes(job, folder)
        error = estimated_bytes / measured_bytes - 1
        errors.append(error)
        _, name = job.model.split("/")
        sizes_mib = [estimated_bytes // MiB, measured_bytes // MiB]
        rows.append([name, job.dtype, job.describe(), *sizes_mib, f"{error:+.1%}"])
    report.print_table(("Model", "dtype", "Job", "Estimate, MiB", "Measured, MiB", "Error"), rows)
    return all(abs(error) <= _MAX_ERROR for error in errors)


def print_published_figures() -> None:
    """Print the estimates for vLLM and for training beside what others have published."""
    # It is imported last, since this process's size is the least peak that it can measure.
    from tests.tools.estimators.published import training_gib, vllm_figures

    rows = []
    for figure in vllm_figures():
        settings = json.dumps({key: figure[key] for key in _VLLM_SETTINGS if key in figure})
        error = figure["estimate"] / figure["value"] - 1
        rows.append(
            [figure["model"], settings, figure["measured"], figure["value"], f"{error:+.1%}"]
        )
    report.print_table(("Model", "Settings", "Figure", "Published", "Error"), rows)

    torchtune_figures = [
        ("full", {}, 60.0),
        ("full, checkpointing", {"checkpoints": True}, 24.9),
        ("LoRA, checkpointing", {"checkpoints": True, "lora": 8}, 8.5),
    ]
    rows = []
    for case, options, published_gib in torchtune_figures:
        estimated_gib = training_gib("Llama-3.2-3B", 2, 4096, **options)
        rows.append([case, f"{estimated_gib:.1f}", published_gib])
    report.print_table(("Llama-3.2-3B, 2 x 4,096", "Estimate, GiB", "torchtune, GiB"), rows)


def main() -> None:
    """Print the tables, and exit with 1 if an estimate is far from its run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--published-only", action="store_true")
    arguments = parser.parse_args()
    if arguments.child:
        job_index, folder = arguments.child
        _run_with_transformers(_JOBS[int(job_index)], folder)
        return
    checks_passed = [] if arguments.published_only else [check_against_runs()]
    print_published_figures()
    report.exit_with(checks_passed)


if __name__ == "__main__":
    main()
