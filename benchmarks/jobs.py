"""Starts jobs of several processes, and watches them from outside."""

import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

import psutil

from benchmarks import measure

_SAMPLE_INTERVAL_SECONDS = 0.2


def start_python(arguments: Sequence[object]) -> psutil.Popen:
    """Start this Python with its output piped."""
    command = measure.as_strings([sys.executable, *arguments])
    return psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def start_torchrun(
    arguments: Sequence[object], *, num_nodes: int, ranks_per_node: int
) -> list[psutil.Popen]:
    """Start a job whose nodes are all on this machine, and return each node's launcher."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        _, free_port = probe.getsockname()
    master = ["--master-addr", "127.0.0.1", "--master-port", free_port]
    sizes = ["--nnodes", num_nodes, "--nproc-per-node", ranks_per_node]
    torchrun = ["-m", "torch.distributed.run", *master, *sizes]
    return [start_python([*torchrun, "--node-rank", node, *arguments]) for node in range(num_nodes)]


def watch_peak_bytes(
    launchers: Sequence[psutil.Popen], until: Callable[[], bool] = lambda: False
) -> int:
    """Sample a job's RAM until it ends or `until` holds, and return the most.

    That is the sum of all its processes' proportional set sizes, so shared pages count once.
    """
    peak_bytes = 0
    while _still_running(launchers) and not until():
        try:
            peak_bytes = max(peak_bytes, _total_bytes(_still_running(launchers)))
        except psutil.Error:  # A process ended while it was being read.
            continue
        time.sleep(_SAMPLE_INTERVAL_SECONDS)
    return peak_bytes


def _still_running(launchers: Sequence[psutil.Popen]) -> list[psutil.Popen]:
    return [launcher for launcher in launchers if launcher.poll() is None]


def _total_bytes(launchers: Sequence[psutil.Popen]) -> int:
    processes: list[psutil.Process] = []
    for launcher in launchers:
        processes += [launcher, *launcher.children(recursive=True)]
    return sum(process.memory_full_info().pss for process in processes)


def finish(launchers: Sequence[psutil.Popen]) -> str:
    """Wait for a job, and return what its first node printed. End the benchmark if it failed."""
    outputs = [launcher.communicate() for launcher in launchers]
    if any(launcher.returncode for launcher in launchers):
        raise SystemExit("\n".join(stderr for _, stderr in outputs))
    stdout, _ = outputs[0]
    return stdout
