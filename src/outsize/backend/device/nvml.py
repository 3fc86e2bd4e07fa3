"""Asks NVIDIA's driver about its GPUs, through the management library NVML.

It imports no torch and starts no CUDA runtime, so it takes no VRAM and little RAM. Every function
also has an answer for a machine without the driver.
"""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import pynvml

T = TypeVar("T")


def gpu_names() -> list[str]:
    """Return the names of the GPUs that the driver sees, whether or not torch can use them."""

    def read() -> list[str]:
        return [str(pynvml.nvmlDeviceGetName(handle)) for handle in _all_handles()]

    return _query(read) or []


def gpu_uuids() -> list[str]:
    """Return the UUIDs of the GPUs that the driver sees, in the order of their indices."""

    def read() -> list[str]:
        return [pynvml.nvmlDeviceGetUUID(handle) for handle in _all_handles()]

    # A launcher asks this once, and then has no more use for NVML.
    return _query(read, keep_open=False) or []


def free_bytes(uuid: str) -> int | None:
    """Return the free VRAM of a GPU, or None if the driver does not say."""

    def read() -> int:
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).free)

    return _query(read)


def own_process_bytes(uuid: str) -> int:
    """Return the VRAM that this process holds on a GPU, or 0 if the driver does not say."""

    def read() -> int:
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        own = [process for process in processes if process.pid == os.getpid()]
        return sum(process.usedGpuMemory or 0 for process in own)

    return _query(read) or 0


def _all_handles() -> list[Any]:
    num_gpus = pynvml.nvmlDeviceGetCount()
    return [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(num_gpus)]


def _query(read: Callable[[], T], *, keep_open: bool = True) -> T | None:
    """Call `read` with NVML open, and return None if either fails.

    Keeping NVML open spares the next query from starting it again.
    """
    try:
        pynvml.nvmlInit()
        try:
            return read()
        finally:
            if not keep_open:
                pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None
