"""`plan --engine` beside runs of transformers on this machine, and beside published figures."""

import argparse
import json
import sys

from benchmarks import measure
from benchmarks.measure import MiB

_SMALL, _SMALLEST = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
# The model, its dtype, rows, tokens, and then new tokens or "train".
_RUNS = (
    (measure.MODEL, "bfloat16", 1, 64, 8),
    (_SMALL, "float32", 8, 512, 8),
    (_SMALLEST, "float32", 2, 4096, 4),
    ("openai-community/gpt2", "float32", 16, 512, 8),
    (_SMALLEST, "float32", 2, 512, "train"),
    (_SMALL, "float32", 1, 256, "train"),
)


def _plain(folder: str, dtype: str, rows: str, tokens: str, job: str) -> None:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    ids = torch.randint(100, 1000, (int(rows), int(tokens)))
    if job.isdigit():
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=int(job),
            min_new_tokens=int(job),
        )
    else:
        optimizer = torch.optim.AdamW(model.train().parameters(), fused=True)
        for _ in range(2):
            model(ids, labels=ids, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    print("{}")


def runs() -> bool:
    """glibc is told to return freed tensors at once, as a GPU's allocator would reuse them."""
    table, errors = [], []
    for name, dtype, rows, tokens, job in _RUNS:
        folder = measure.model_folder(name)
        command = (
            sys.executable,
            "-m",
            "benchmarks.estimates",
            "--plain",
            folder,
            dtype,
            rows,
            tokens,
            job,
        )
        peak_bytes = measure.run(command, env={"MALLOC_MMAP_THRESHOLD_": "65536"}).peak_bytes
        generates = isinstance(job, int)
        flags = (
            ("--prompt-tokens", tokens, "--max-new-tokens", job)
            if generates
            else ("--job", "train", "--seq-len", tokens)
        )
        asked = (
            "--engine",
            "transformers",
            "--device",
            "cpu",
            "--dtype",
            dtype,
            "--batch",
            rows,
            *flags,
            "--json",
        )
        planned = measure.run([sys.executable, "-m", "outsize", "plan", folder, *asked]).output[
            "planned_peak"
        ]["ram"]
        errors.append(planned / peak_bytes - 1)
        case = f"{rows} x {tokens:,} + {job}" if generates else f"training, {rows} x {tokens:,}"
        table.append(
            (
                name.partition("/")[2],
                dtype,
                case,
                planned // MiB,
                peak_bytes // MiB,
                f"{errors[-1]:+.1%}",
            )
        )
    measure.print_table(("Model", "dtype", "Job", "Estimate, MiB", "Measured, MiB", "Error"), table)
    return max(map(abs, errors)) <= 0.1


def published() -> None:
    from tests.tools.estimators.published import training_gib, vllm_figures

    table = []
    for figure in vllm_figures():
        settings = {
            key: figure[key]
            for key in ("tensor_ranks", "stages", "context_tokens")
            if key in figure
        }
        error = f"{figure['estimate'] / figure['value'] - 1:+.1%}"
        table.append(
            (figure["model"], json.dumps(settings), figure["measured"], figure["value"], error)
        )
    measure.print_table(("Model", "Settings", "Figure", "Published", "Error"), table)
    steps = (
        ("full", {}, 60.0),
        ("full, checkpointing", {"checkpoints": True}, 24.9),
        ("LoRA, checkpointing", {"checkpoints": True, "lora": 8}, 8.5),
    )
    table = [
        (case, f"{training_gib('Llama-3.2-3B', 2, 4096, **step):.1f}", gib)
        for case, step, gib in steps
    ]
    measure.print_table(("Llama-3.2-3B, 2 x 4,096", "Estimate, GiB", "torchtune, GiB"), table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plain", nargs=5, help=argparse.SUPPRESS)
    parser.add_argument("--published-only", action="store_true")
    arguments = parser.parse_args()
    if arguments.plain:
        return _plain(*arguments.plain)
    holds = arguments.published_only or runs()
    published()
    sys.exit(not holds)


if __name__ == "__main__":
    main()
