"""Measures `outsize serve`: its speed, a soak, what agents need, and lm-evaluation-harness."""

import argparse
import asyncio
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx2
import psutil

from benchmarks import agents, checkpoints, clients, commands, measure, peers, report
from benchmarks.commands import NO_DRAFT, ON_CPU, ONE_GIB, Flags
from benchmarks.measure import KiB, MiB
from benchmarks.report import Comparison, Measurement

_NUM_CLIENTS = 16
_PROMPT_TOKENS = 64
_NEW_TOKENS = 64
_VOCABULARY_SIZE = 49152
_COLD = (*ON_CPU, *ONE_GIB, "--io", "direct", *NO_DRAFT)

_AGENT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_NUM_SOAK_CLIENTS = 64
_SETTLE_SECONDS = 10  # for the server to drop the requests that were still open
_MAX_LOGPROB_DIFFERENCE = 1e-3


@dataclass(frozen=True)
class _RunningServer:
    """A server in a child process."""

    url: str
    planned_bytes: int
    process: psutil.Popen

    def peak_bytes(self) -> int:
        """Return its peak RAM so far, as the kernel counts it."""
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        peak_line = next(line for line in lines if line.startswith("VmHWM"))
        _name, peak_kib, _unit = peak_line.split()
        return int(peak_kib) * KiB


@contextmanager
def _serving(folder: Path, flags: Flags) -> Iterator[_RunningServer]:
    """Run a server until the block ends, and end the benchmark if it does not exit cleanly."""
    command = [sys.executable, "-m", "outsize", "serve", folder, "--port", 0, "--json", *flags]
    with psutil.Popen(measure.as_strings(command), stdout=subprocess.PIPE) as process:
        try:
            summary = json.loads(process.stdout.readline())
            yield _RunningServer(summary["url"], summary["planned_peak"]["ram"], process)
        finally:
            process.terminate()
    if process.returncode:
        raise SystemExit(f"The server ended with {process.returncode}.")


def compare_speed() -> bool:
    """Compare many clients with one and with `outsize batch`. Return whether the plan held."""
    folder = checkpoints.download()
    # The many clients get the prompts of `batch --synthetic`. The lone client gets one more, so
    # that nobody's prompt is cached.
    *prompts, lone_prompt = [
        random.Random(seed).choices(range(_VOCABULARY_SIZE), k=_PROMPT_TOKENS)
        for seed in range(1, _NUM_CLIENTS + 2)
    ]
    batch = commands.batch(
        folder,
        _COLD,
        num_rows=_NUM_CLIENTS,
        prompt_tokens=_PROMPT_TOKENS,
        new_tokens=_NEW_TOKENS,
        cold=[folder],
    )
    with _serving(folder, _COLD) as server:
        measure.evict([folder])
        many_clients = _measure_clients(server, prompts)
        one_client = _measure_clients(server, [lone_prompt])
        kept_to_plan = server.peak_bytes() <= server.planned_bytes

    compare = partial(Comparison, case=f"{_NUM_CLIENTS} clients at 1 GiB, cold", ours=many_clients)
    comparisons = [
        compare(peer="one client", theirs=one_client, target_ratio=10),
        compare(peer="`outsize batch`", theirs=Measurement.of_batch(batch), target_ratio=0.9),
    ]
    report.print_comparisons(comparisons)
    return kept_to_plan


def _measure_clients(server: _RunningServer, prompts: list[list[int]]) -> Measurement:
    rate = asyncio.run(clients.tokens_per_second(server.url, prompts, _NEW_TOKENS))
    return Measurement(rate, server.peak_bytes())


def soak(model: str, num_clients: int, minutes: float) -> bool:
    """Keep a server busy, and return whether it kept to its plan, never failed, and ended empty."""
    folder = checkpoints.download(model)
    with _serving(folder, [*ON_CPU, "--ram", "900MiB"]) as server:
        with _sampling_ram(server.process) as ram_samples:
            outcomes = asyncio.run(clients.run_crowd(server.url, num_clients, minutes * 60))
        time.sleep(_SETTLE_SECONDS)
        status = httpx2.get(f"{server.url}/status").json()
        peak_bytes = server.peak_bytes()

    medians = ", ".join(f"{median / MiB:.0f}" for median in _median_of_each_fifth(ram_samples))
    row = [server.planned_bytes // MiB, peak_bytes // MiB, medians, dict(sorted(outcomes.items()))]
    header = ("Planned, MiB", "Peak, MiB", "Median of each fifth, MiB", "Outcomes")
    report.print_table(header, [row])
    is_empty = status["running"] == status["waiting"] == status["kv"]["used"] == 0
    has_failed = any(outcome.startswith(("5", "error")) for outcome in outcomes)
    return peak_bytes <= server.planned_bytes and is_empty and not has_failed


@contextmanager
def _sampling_ram(process: psutil.Popen) -> Iterator[list[int]]:
    """Yield a list that gains the process's resident bytes every second, until the block ends."""
    samples: list[int] = []
    finished = threading.Event()

    def keep_sampling() -> None:
        while not finished.wait(1):
            samples.append(process.memory_info().rss)

    threading.Thread(target=keep_sampling).start()
    try:
        yield samples
    finally:
        finished.set()


def _median_of_each_fifth(samples: list[int]) -> Iterator[float]:
    for fifth in range(5):
        start = fifth * len(samples) // 5
        stop = (fifth + 1) * len(samples) // 5
        yield statistics.median(samples[start:stop])


def check_agents(model: str) -> bool:
    """Return whether each SDK completes a tool round trip, and idle sockets lock nobody out."""
    folder = checkpoints.download(model)
    health_seconds = _seconds_to_health(folder)
    with _serving(folder, ON_CPU) as server:
        rows = list(agents.round_trips(server.url))
        waited_seconds = agents.seconds_among_idle_connections(server.url)
    report.print_table(("API", "Streamed", "Arguments", "Answer"), rows)
    header = ("First answer from /health, s", "New client among 1,000 idle, s")
    report.print_table(header, [(f"{health_seconds:.2f}", f"{waited_seconds:.2f}")])
    return all(agents.is_complete(arguments, answer) for *_, arguments, answer in rows)


def _seconds_to_health(folder: Path) -> float:
    """Start a server, and return how long it takes to give /health any answer."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        _, port = placeholder.getsockname()
    command = [sys.executable, "-m", "outsize", "serve", folder, "--port", port, *ON_CPU]
    with httpx2.Client(timeout=60) as http:
        started_at = time.perf_counter()
        with psutil.Popen(measure.as_strings(command)) as process:
            while process.poll() is None:
                try:
                    http.get(f"http://127.0.0.1:{port}/health")
                except httpx2.ConnectError:
                    time.sleep(0.02)
                else:
                    process.terminate()
                    return time.perf_counter() - started_at
    raise SystemExit(f"The server ended with {process.returncode}.")


class _Score(NamedTuple):
    """What the harness found for one continuation."""

    logprob: float
    is_greedy: str


def check_harness() -> bool:
    """Return whether the harness gets the same float32 scores from us as from transformers."""
    python = peers.install_harness()
    folder = checkpoints.download(checkpoints.SMALLEST_MODEL)
    with (
        tempfile.TemporaryDirectory() as task_folder,
        _serving(folder, [*ON_CPU, "--dtype", "float32"]) as server,
    ):
        clients.write_harness_task(Path(task_folder))
        run_harness = partial(_run_harness, python, Path(task_folder))
        theirs = run_harness("hf", f"pretrained={folder},dtype=float32")
        url = f"{server.url}/v1/completions"
        ours = run_harness("local-completions", f"model={folder},base_url={url},num_concurrent=2")

    pairs = list(zip(ours, theirs, strict=True))
    max_difference = max(abs(our.logprob - their.logprob) for our, their in pairs)
    flags_agree = all(our.is_greedy == their.is_greedy for our, their in pairs)
    header = ("Log-likelihoods", "Largest difference", "Greedy flags agree")
    report.print_table(header, [(len(pairs), f"{max_difference:.1e}", flags_agree)])
    return max_difference < _MAX_LOGPROB_DIFFERENCE and flags_agree


def _run_harness(python: Path, task_folder: Path, backend: str, settings: str) -> list[_Score]:
    output_folder = task_folder / backend
    model = ["--model", backend, "--model_args", settings, "--batch_size", 4, *ON_CPU]
    task = ["--tasks", "local", "--include_path", task_folder]
    output = ["--log_samples", "--output_path", output_folder]
    command = measure.as_strings([python, "-m", "lm_eval", *model, *task, *output])
    env = os.environ | {"HF_DATASETS_CACHE": str(task_folder)}
    subprocess.run(command, check=True, env=env, stdout=sys.stderr)

    lines = next(output_folder.rglob("samples_*")).read_text().splitlines()
    samples = [json.loads(line) for line in lines]
    scores = []
    for sample in sorted(samples, key=lambda sample: sample["doc_id"]):
        for logprob, is_greedy in sample["filtered_resps"]:
            scores.append(_Score(float(logprob), str(is_greedy)))
    return scores


def main() -> None:
    """Run the parts that the command line asks for, and exit with 1 if any of them fails."""
    names = ["speed", "soak", "agents", "harness"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--minutes", type=float, default=10, help="the length of the soak")
    parser.add_argument("--clients", type=int, default=_NUM_SOAK_CLIENTS, help="in the soak")
    parser.add_argument("--soak-model", default=checkpoints.SMALL_MODEL)
    parser.add_argument("--agent-model", default=_AGENT_MODEL)
    arguments = parser.parse_args()

    parts = {
        "speed": compare_speed,
        "soak": lambda: soak(arguments.soak_model, arguments.clients, arguments.minutes),
        "agents": lambda: check_agents(arguments.agent_model),
        "harness": check_harness,
    }
    report.exit_with([parts[name]() for name in arguments.only])


if __name__ == "__main__":
    main()
