"""Training on the CPU: its speed beside plain PyTorch, its peaks beside its plans, and many ranks on one machine."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import checkpoints, jobs, measure, peers
from benchmarks.measure import MiB
from benchmarks.speed import Row, Side, print_rows

_SMALL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_PLAIN = Path(__file__).with_name("torch_trainer.py")
_OPT_100M = checkpoints.OPT_6_7B | {
    "dtype": "float32",
    "hidden_size": 768,
    "word_embed_proj_dim": 768,
    "ffn_dim": 3072,
    "num_hidden_layers": 14,
    "num_attention_heads": 12,
    "vocab_size": 4096,
}


def speed(home: Path, rounds: int) -> bool:
    folder, rows, sizes = measure.model_folder(_SMALL_MODEL), [], (4, 512, 4)
    # Without bfloat16 instructions, autocast only slows PyTorch down.
    flags = [] if measure.machine()["kernels"] == "avx512bf16" else ["--float32"]
    for _ in range(rounds):
        ours = measure.outsize_train(
            folder, *sizes, "--device", "cpu", "--ram", "1GiB", home=home, cold=True
        )
        theirs = measure.run([sys.executable, _PLAIN, folder, *sizes, *flags])
        sides = (Side(run.output["tokens_per_second"], run.peak_bytes) for run in (ours, theirs))
        rows.append(
            Row(
                "Full AdamW, 4 x 512, cold", "PyTorch, checkpointing", "tokens/s", 0.9, *sides
            ).logged()
        )
    print_rows([rows], _SMALL_MODEL)
    return ours.peak_bytes <= ours.output["planned_peak"]["ram"]


def bounds(home: Path, _: int) -> bool:
    small, rows, holds = measure.model_folder(_SMALL_MODEL), [], True

    def least(*flags: object) -> str:
        plan = measure.run(
            [sys.executable, "-m", "outsize", "plan", small, "--job", "train", "--json", *flags]
        )
        return f"{plan.output['minimum']['ram'] // MiB}MiB"

    cases = [
        (small, 2, 512, least("--device", "cpu"), ()),
        (small, 4, 512, "1GiB", ()),
        (small, 1, 2048, "1536MiB", ()),
        (small, 2, 256, "1GiB", ("--from-scratch", "--dtype", "float32")),
        (measure.model_folder("openai-community/gpt2"), 2, 512, "1GiB", ()),
        (measure.model_folder(), 1, 512, "1GiB", ("--lora", 16)),
        (small, 2, 256, "8GiB", ("--ranks", 2)),
    ]
    for folder, num_rows, tokens, ram, flags in cases:
        run = measure.outsize_train(
            folder, num_rows, tokens, 2, "--device", "cpu", "--ram", ram, *flags, home=home
        )
        peak_bytes = run.output["measured_peak"]["ram"] if "--ranks" in flags else run.peak_bytes
        planned_bytes, name = (
            run.output["planned_peak"]["ram"],
            folder.parent.parent.name.rpartition("--")[2],
        )
        case = f"{name}, {num_rows} x {tokens:,}", " ".join(map(str, ["--ram", ram, *flags]))
        rows.append(
            (*case, planned_bytes // MiB, peak_bytes // MiB, f"{peak_bytes / planned_bytes:.0%}")
        )
        holds &= peak_bytes <= planned_bytes
    measure.print_table(
        ("Model and step", "Flags", "Planned, MiB", "Measured, MiB", "Of the plan"), rows
    )
    return holds


def ranks(home: Path, _: int) -> bool:
    (home / "config.json").write_text(json.dumps(_OPT_100M))
    sizes = (
        "--synthetic",
        64,
        "--batch",
        16,
        "--seq-len",
        128,
        "--device",
        "cpu",
        "--ram",
        "5GiB",
        "--json",
    )
    command = "-m", "outsize", "train", home, "--from-scratch", "--out", home / "out", *sizes
    peak_bytes = jobs.watch(agents := jobs.torchrun(2, 8, *command, "--steps", 2))
    planned_bytes = 2 * json.loads(jobs.finish(agents))["planned_peak"]["ram"]

    metrics = home / "out/metrics.jsonl"
    jobs.watch(
        agents := jobs.torchrun(2, 8, *command, "--steps", 50),
        lambda: metrics.read_text().count("\n") > 2,
    )
    workers, start = [rank for agent in agents for rank in agent.children()], time.perf_counter()
    workers[-1].kill()
    errors = [agent.communicate()[1] for agent in agents]
    seconds, orphans = time.perf_counter() - start, sum(rank.is_running() for rank in workers)
    row = planned_bytes // MiB, peak_bytes // MiB, f"{seconds:.1f}", orphans
    measure.print_table(
        ("2 x 8 ranks: planned, MiB", "Measured, MiB", "Seconds to end after a kill", "Orphans"),
        [row],
    )
    print(
        *(line for error in errors for line in error.splitlines() if line.startswith("error:")),
        sep="\n",
        end="\n\n",
    )
    return peak_bytes <= planned_bytes and seconds < 60 and not orphans


def loading(home: Path, _: int) -> bool:
    """Both sides stop once every rank has its float32 weights."""
    rows = []
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", _SMALL_MODEL):
        folder, peaks = measure.model_folder(name), []
        for flag in ("--only-shard", "--only-load"):
            peaks.append(jobs.watch(agents := jobs.torchrun(1, 4, _PLAIN, folder, 4, 64, 1, flag)))
            jobs.finish(agents)
        copy_bytes = 2 * (folder / "model.safetensors").stat().st_size
        beyond = f"{(peaks[0] - copy_bytes) / 4 / MiB:.0f}"
        rows.append(
            (name.partition("/")[2], copy_bytes // MiB, peaks[0] // MiB, beyond, peaks[1] // MiB)
        )
    measure.print_table(
        ("4 ranks, MiB", "One copy", "outsize", "Beyond it, a rank", "A load in every rank"), rows
    )
    return True


def main() -> None:
    parts = {part.__name__: part for part in (speed, bounds, ranks, loading)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, passed = parser.parse_args(), True
    peers.HOME.mkdir(exist_ok=True)
    for name in arguments.only:
        with tempfile.TemporaryDirectory(dir=peers.HOME) as home:
            passed &= parts[name](Path(home), arguments.rounds)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
