"""Opens Gloo and NCCL process groups of our own, and leaves torch's default group alone."""

import sys
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from outsize.distributed.addresses import LOOPBACK, is_on_loopback
from outsize.distributed.rank_info import RankInfo

# The watchdog has the real deadlines. In milliseconds, this one must still fit in 31 bits.
PATIENT_TIMEOUT = timedelta(days=20)


def open_process_group(backend: str, store: dist.Store, rank_info: RankInfo) -> Any:
    """Wait for every rank, and return their group. `backend` is "gloo" or "nccl"."""
    distributed: Any = dist  # torch's type stubs lack the options that are set here.
    if backend == "nccl":
        options = distributed.ProcessGroupNCCL.Options()
        options._timeout = PATIENT_TIMEOUT
        return distributed.ProcessGroupNCCL(store, rank_info.rank, rank_info.world_size, options)

    gloo_class = distributed.ProcessGroupGloo
    if not is_on_loopback(rank_info) or sys.platform == "win32":
        return gloo_class(store, rank_info.rank, rank_info.world_size, PATIENT_TIMEOUT)
    options = gloo_class._Options()
    options._devices = [gloo_class.create_device(hostname=LOOPBACK)]
    options._timeout = PATIENT_TIMEOUT
    return gloo_class(store, rank_info.rank, rank_info.world_size, options)
