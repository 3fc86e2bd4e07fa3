"""Tries a transport in a child of each rank. A driver can hang there, or crash, and the job loses nothing."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from dataclasses import asdict
from typing import NamedTuple, NoReturn

import torch
import torch.distributed as dist

from outsize.distributed.health.activity import Activity
from outsize.distributed.health.oom import OomCounter
from outsize.distributed.processes import describe_exit, python_command
from outsize.distributed.rank import Rank
from outsize.distributed.rank_info import RankInfo
from outsize.distributed.store import connect_store
from outsize.distributed.transports import TRIAL_SECONDS, Transport

START_SECONDS = 120.0  # to import torch and start CUDA
_POLL_SECONDS = 0.05
_CRASH_SECONDS = 1.0


class TransportFault(NamedTuple):
    is_crash: bool
    text: str
    """Empty if the trial passed."""


def find_fault(rank: Rank, transport: Transport, device: torch.device, key: str) -> TransportFault:
    """Every rank calls it with the same new `key`. The greatest of their faults is the likeliest cause."""
    order = json.dumps([asdict(rank.place), asdict(transport), str(device), key])
    command, variables = python_command("outsize.distributed.transport_probe")
    oom, deadline = OomCounter(), time.monotonic() + START_SECONDS
    with subprocess.Popen(
        [*command, order],
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as child:
        store = dist.PrefixStore(key, connect_store(rank.place))
        while child.poll() is None and time.monotonic() < deadline and not store.check(["fault"]):
            time.sleep(_POLL_SECONDS)
        with contextlib.suppress(
            subprocess.TimeoutExpired
        ):  # a peer sees a crash before the parent can
            child.wait(_CRASH_SECONDS)
        code = child.returncode
        child.kill()
    if code == 0:
        return TransportFault(False, "")
    ending = (
        f"did not start in {START_SECONDS:g} s"
        if code is None
        else describe_exit(code, oom).rstrip(".")
    )
    own = f"the trial on rank {rank.place.rank} {ending}"
    first = store.compare_set("fault", "", own).decode()
    return TransportFault(True, own) if code and code < 0 else TransportFault(False, first)


def _try(place: RankInfo, transport: Transport, device: torch.device, key: str) -> NoReturn:
    store = dist.PrefixStore(key, connect_store(place))

    def fail(fault: str) -> NoReturn:
        dist.PrefixStore(key, connect_store(place)).compare_set(
            "fault", "", fault
        )  # `store` may be in use
        os._exit(1)

    try:
        torch.zeros(1, device=device)
        rank = Rank(
            place, store, Activity()
        )  # all are ready once this returns, so the deadline is the links' alone
        threading.Timer(TRIAL_SECONDS, fail, [f"an exchange hung for {TRIAL_SECONDS:g} s"]).start()
        rank.connect(transport, device)
        store.set(f"passed {place.rank}", "")
        store.wait([f"passed {other}" for other in range(place.world_size)])
    except Exception as error:
        fail(" ".join(str(error).split()) or type(error).__name__)
    os._exit(0)


def _end_with_parent() -> NoReturn:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    place, transport, device, key = json.loads(sys.argv[1])
    _try(RankInfo(**place), Transport(**transport), torch.device(device), key)
