"""Tries a transport in a child process of each rank, which runs this module as a program.

A driver can hang or crash in there, and the job loses nothing.
"""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from dataclasses import asdict, dataclass
from typing import NoReturn

import torch
import torch.distributed as dist

from outsize.distributed.health.activity import Activity
from outsize.distributed.health.oom import OomCounter
from outsize.distributed.processes import describe_exit, python_command
from outsize.distributed.rank import Rank
from outsize.distributed.rank_info import RankInfo
from outsize.distributed.store import connect_store
from outsize.distributed.transports import PROBE_SECONDS, Transport

_START_SECONDS = 120.0  # This is to import torch and start CUDA.
_POLL_SECONDS = 0.05
_CRASH_SECONDS = 1.0  # Another rank may see a child's crash so long before its own parent does.
_FAULT_KEY = "fault"  # The store holds the first fault that any rank or child found.


@dataclass(frozen=True, order=True)
class TransportFault:
    """What one rank found wrong with a transport.

    The greatest of the ranks' faults is the likeliest cause, as a crash makes the others fail too.
    """

    is_crash: bool
    text: str
    """It is empty if the transport works."""


def find_fault(
    rank_info: RankInfo, transport: Transport, device: torch.device, key: str
) -> TransportFault:
    """Try `transport` in a child process. Every rank must call this, with the same unused `key`."""
    arguments = json.dumps([asdict(rank_info), asdict(transport), str(device), key])
    command, variables = python_command("outsize.distributed.transport_probe")
    oom_counter = OomCounter()
    deadline = time.monotonic() + _START_SECONDS
    with subprocess.Popen(
        [*command, arguments],
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as child:
        store = _open_probe_store(rank_info, key)
        while child.poll() is None and time.monotonic() < deadline:
            if store.check([_FAULT_KEY]):
                break
            time.sleep(_POLL_SECONDS)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_CRASH_SECONDS)
        exit_code = child.returncode
        child.kill()

    if exit_code == 0:
        return TransportFault(is_crash=False, text="")
    if exit_code is None:
        ending = f"did not start in {_START_SECONDS:g} s"
    else:
        ending = describe_exit(exit_code, oom_counter).rstrip(".")
    own_fault = f"the trial on rank {rank_info.rank} {ending}"
    first_fault = _record_fault(store, own_fault)
    if exit_code is not None and exit_code < 0:
        return TransportFault(is_crash=True, text=own_fault)
    return TransportFault(is_crash=False, text=first_fault)


def _open_probe_store(rank_info: RankInfo, key: str) -> dist.Store:
    return dist.PrefixStore(key, connect_store(rank_info))


def _record_fault(store: dist.Store, fault: str) -> str:
    """Record a fault unless an earlier one is there, and return whichever came first."""
    return store.compare_set(_FAULT_KEY, "", fault).decode()


def _probe(rank_info: RankInfo, transport: Transport, device: torch.device, key: str) -> NoReturn:
    """Connect to the other ranks' children, and exit with 0 once all have passed their check."""
    store = _open_probe_store(rank_info, key)

    def fail(fault: str) -> NoReturn:
        # This takes a new connection, since the main thread may be stuck in `store`.
        _record_fault(_open_probe_store(rank_info, key), fault)
        os._exit(1)

    try:
        torch.zeros(1, device=device)  # This starts CUDA.
        rank = Rank(rank_info, store, Activity())
        # Every child is ready by now, so the deadline covers only the transport.
        threading.Timer(PROBE_SECONDS, fail, [f"an exchange hung for {PROBE_SECONDS:g} s"]).start()
        rank.connect(transport, device)
        store.set(f"passed {rank_info.rank}", "")
        store.wait([f"passed {other}" for other in range(rank_info.world_size)])
    except Exception as error:
        one_line = " ".join(str(error).split())
        fail(one_line or type(error).__name__)
    os._exit(0)


def _exit_with_parent() -> NoReturn:
    os.read(0, 1)  # Nothing is ever sent, so this returns when the parent's end closes.
    os._exit(1)


def _main() -> NoReturn:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    rank_fields, transport_fields, device, key = json.loads(sys.argv[1])
    _probe(RankInfo(**rank_fields), Transport(**transport_fields), torch.device(device), key)


if __name__ == "__main__":
    _main()
