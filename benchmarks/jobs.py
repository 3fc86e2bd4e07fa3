"""Jobs of several processes, watched from outside."""

import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

import psutil


def torchrun(nodes: int, ranks: int, *command: object) -> list[psutil.Popen]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = (
            "--nnodes",
            nodes,
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            probe.getsockname()[1],
        )
    launcher = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        *place,
        "--nproc-per-node",
        ranks,
        "--node-rank",
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return [
        psutil.Popen([str(word) for word in (*launcher, node, *command)], **pipes)
        for node in range(nodes)
    ]


def watch(agents: Sequence[psutil.Popen], until: Callable[[], bool] = lambda: False) -> int:
    """The peak of all their processes' proportional set sizes, sampled."""
    peak_bytes = 0
    while any(agent.poll() is None for agent in agents) and not until():
        try:
            family = [
                each
                for agent in agents
                if agent.poll() is None
                for each in (agent, *agent.children(True))
            ]
            peak_bytes = max(peak_bytes, sum(each.memory_full_info().pss for each in family))
        except psutil.Error:
            continue
        time.sleep(0.2)
    return peak_bytes


def finish(agents: Sequence[psutil.Popen]) -> str:
    outputs = [agent.communicate() for agent in agents]
    if any(agent.returncode for agent in agents):
        raise SystemExit("\n".join(error for _, error in outputs))
    return outputs[0][0]
