import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

RANK = str(Path(__file__).with_name("rank.py"))
LAUNCH = (
    "import sys; from outsize.distributed.supervisor import launch; "
    "sys.exit(launch(sys.argv[2:], int(sys.argv[1])))"
)


class Jobs:
    """Starts launchers and ranks, whose ranks write `RANK.pid` in `folder` once they are ready."""

    def __init__(self, folder):
        self.folder = folder
        self.started = []
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]

    def start(self, *arguments, **variables):
        variables |= {
            "TMPDIR": self.folder,
            "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        }
        env = os.environ | {name: str(value) for name, value in variables.items()}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = psutil.Popen(
            [sys.executable, *map(str, arguments)], env=env, text=True, process_group=0, **pipes
        )
        self.started.append(process)
        return process

    def launch_code(self, code, ranks=2, **variables):
        return self.start("-c", LAUNCH, ranks, sys.executable, "-c", code, self.folder, **variables)

    def launch(self, scenario, ranks=2, **variables):
        return self.start(
            "-c", LAUNCH, ranks, sys.executable, RANK, scenario, self.folder, **variables
        )

    def by_hand(self, scenario, rank, world_size, **variables):
        """One rank, as a node of its own."""
        place = {
            "RANK": rank,
            "WORLD_SIZE": world_size,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": self.port,
        }
        return self.start(RANK, scenario, self.folder, **place, **variables)

    def torchrun(self, scenario, sizes, **variables):
        shared = [
            "-m",
            "torch.distributed.run",
            f"--nnodes={len(sizes)}",
            "--master-addr=127.0.0.1",
        ]
        shared.append(f"--master-port={self.port}")
        nodes = [
            (f"--node-rank={node}", f"--nproc-per-node={size}") for node, size in enumerate(sizes)
        ]
        return [
            self.start(*shared, *node, RANK, scenario, self.folder, **variables) for node in nodes
        ]

    def ranks(self, count=2):
        paths = [self.folder / f"{rank}.pid" for rank in range(count)]
        self.until(lambda: all(path.exists() and path.read_text() for path in paths))
        ranks = [psutil.Process(int(path.read_text())) for path in paths]
        self.started += ranks
        return ranks

    @staticmethod
    def until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    @staticmethod
    def end(process):
        """Its exit code and standard error.

        The pipes close only when every descendant has ended too.
        """
        _, errors = process.communicate(timeout=60)
        return process.returncode, errors


@pytest.fixture
def jobs(tmp_path):
    jobs = Jobs(tmp_path)
    yield jobs
    for process in jobs.started:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in (*process.children(recursive=True), process):
                member.kill()
