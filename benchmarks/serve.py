"""`outsize serve`: its speed beside one client's and `outsize batch`'s, a soak, and lm-evaluation-harness."""

import argparse
import asyncio
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import httpx2
import psutil

from benchmarks import clients, measure, peers
from benchmarks.measure import MiB
from benchmarks.speed import Row, Side, print_rows

_CLIENTS, _TOKENS = 16, 64
_COLD = "--device", "cpu", "--ram", "1GiB", "--io", "direct", *measure.NO_GUESSES
_SMALL, _SMALLEST = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextlib.contextmanager
def _serving(model: object, *flags: object) -> Iterator[tuple[dict, psutil.Popen]]:
    command = [
        sys.executable,
        "-m",
        "outsize",
        "serve",
        str(model),
        "--port",
        "0",
        "--json",
        *map(str, flags),
    ]
    with psutil.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield json.loads(process.stdout.readline()), process
        finally:
            process.terminate()
    if process.returncode:
        raise SystemExit(f"The server ended with {process.returncode}.")


def _peak_bytes(process: psutil.Popen) -> int:
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def speed(_: argparse.Namespace) -> bool:
    """Each side has prompts that it has not seen: those of `batch --synthetic`, and one more for the lone client."""
    folder = measure.model_folder()
    prompts = [
        random.Random(number).choices(range(49152), k=_TOKENS) for number in range(1, _CLIENTS + 2)
    ]
    batch = measure.outsize_batch(folder, _CLIENTS, _TOKENS, _TOKENS, *_COLD, cold=[folder])
    with _serving(folder, *_COLD) as (server, process):
        measure.evict([folder])
        many, one = (
            Side(asyncio.run(clients.rate(server["url"], some, _TOKENS)), _peak_bytes(process))
            for some in (prompts[:-1], prompts[-1:])
        )
    case, batched = (
        f"{_CLIENTS} clients at 1 GiB, cold",
        Side(measure.batch_rate(batch), batch.peak_bytes),
    )
    rows = (
        Row(case, "one client", "tokens/s", 10, many, one),
        Row(case, "`outsize batch`", "tokens/s", 0.9, many, batched),
    )
    print_rows([[row] for row in rows])
    return one.peak_bytes <= server["planned_peak"]["ram"]


def soak(arguments: argparse.Namespace) -> bool:
    samples, done = [], threading.Event()
    with _serving(measure.model_folder(_SMALL), "--device", "cpu", "--ram", "900MiB") as (
        server,
        process,
    ):

        def sample() -> None:
            while not done.wait(1):
                samples.append(process.memory_info().rss)

        threading.Thread(target=sample).start()
        try:
            outcomes: Counter[str] = asyncio.run(
                clients.crowd(server["url"], 64, arguments.minutes * 60)
            )
        finally:
            done.set()
        time.sleep(10)
        status, peak_bytes = httpx2.get(f"{server['url']}/status").json(), _peak_bytes(process)
    fifths = [
        round(statistics.median(samples[n * len(samples) // 5 : (n + 1) * len(samples) // 5]) / MiB)
        for n in range(5)
    ]
    row = (
        server["planned_peak"]["ram"] // MiB,
        peak_bytes // MiB,
        ", ".join(map(str, fifths)),
        dict(sorted(outcomes.items())),
    )
    measure.print_table(
        ("Planned, MiB", "Peak, MiB", "Median of each fifth, MiB", "Outcomes"), [row]
    )
    is_empty = status["running"] == status["waiting"] == status["kv"]["used"] == 0
    has_failed = any(outcome.startswith(("5", "error")) for outcome in outcomes)
    return peak_bytes <= server["planned_peak"]["ram"] and is_empty and not has_failed


def harness(_: argparse.Namespace) -> bool:
    """In float32, on a multiple-choice task made here."""
    python, folder = peers.install_harness(), measure.model_folder(_SMALLEST)
    with (
        tempfile.TemporaryDirectory() as name,
        _serving(folder, "--device", "cpu", "--dtype", "float32") as (server, _),
    ):
        home = clients.write_task(Path(name))
        backends = {
            "hf": f"pretrained={folder},dtype=float32",
            "local-completions": f"model={folder},base_url={server['url']}/v1/completions,num_concurrent=2",
        }
        found = []
        for backend, settings in backends.items():
            flags = (
                "--tasks",
                "local",
                "--include_path",
                home,
                "--batch_size",
                "4",
                "--device",
                "cpu",
                "--log_samples",
            )
            command = [
                python,
                "-m",
                "lm_eval",
                "--model",
                backend,
                "--model_args",
                settings,
                *flags,
            ]
            variables = os.environ | {"HF_DATASETS_CACHE": name}
            subprocess.run(
                [*command, "--output_path", home / backend],
                check=True,
                env=variables,
                stdout=sys.stderr,
            )
            lines = next((home / backend).rglob("samples_*")).read_text().splitlines()
            rows = sorted(map(json.loads, lines), key=lambda row: row["doc_id"])
            found.append(
                [
                    (float(answer[0]), str(answer[1]))
                    for row in rows
                    for answer in row["filtered_resps"]
                ]
            )
    gap = max(abs(ours[0] - theirs[0]) for theirs, ours in zip(*found, strict=True))
    agree = all(ours[1] == theirs[1] for theirs, ours in zip(*found, strict=True))
    measure.print_table(
        ("Log-likelihoods", "Largest difference", "Greedy flags agree"),
        [(len(found[0]), f"{gap:.1e}", agree)],
    )
    return gap < 1e-3 and agree


def main() -> None:
    parts = {part.__name__: part for part in (speed, soak, harness)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--minutes", type=float, default=10, help="of the soak")
    arguments = parser.parse_args()
    sys.exit(not all([parts[name](arguments) for name in arguments.only]))  # noqa: C419  (every part runs)


if __name__ == "__main__":
    main()
