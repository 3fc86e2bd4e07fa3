"""Describes this machine. Speeds are measured once and remembered, so that a plan repeats."""

import contextlib
import json
import os
import platform
from collections.abc import Callable
from pathlib import Path

import torch

from outsize.backend import rates
from outsize.backend.device import host
from outsize.backend.device.base import Accelerator
from outsize.backend.kernels.base import Kernels
from outsize.backend.kernels.compiled import CompiledKernels
from outsize.backend.kernels.library import usable_builds
from outsize.backend.kernels.portable import PortableKernels
from outsize.planner.hardware import Hardware, Processor
from outsize.utils import host_limits

_UNMEASURED_DISK_RATE = 1e9


def ram_total_and_free() -> tuple[int, int]:
    total_bytes, available_bytes = host_limits.ram_total_and_available()
    return total_bytes, min(total_bytes, available_bytes + host.private_bytes())


def cpu_kernels(threads: int) -> Kernels:
    builds = list(usable_builds().values())
    return CompiledKernels(builds[-1], threads) if builds else PortableKernels()


def probe(gpu: Accelerator | None, weights: Path, *, remeasure: bool = False) -> Hardware:
    """`weights` is a weight file, or the folder that will hold them."""
    if (quota := host_limits.core_quota()) and quota < torch.get_num_threads():
        torch.set_num_threads(quota)
    name, threads, build = (
        _cpu_name(),
        torch.get_num_threads(),
        next(reversed(usable_builds()), None),
    )
    cpu_rates = _remembered(
        f"{name} x{threads} {build}", lambda: rates.cpu_rates(cpu_kernels(threads)), 3, remeasure
    )
    disk_rates = _remembered(
        f"disk {weights.stat().st_dev}", lambda: _disk_rates(weights), 1, remeasure
    )
    card = None
    if gpu:
        gpu_rates = _remembered(
            gpu.name, lambda: rates.gpu_rates(gpu, PortableKernels()), 3, remeasure
        )
        gpu.release()
        card = Processor(gpu.name, gpu.total_bytes, gpu.free_bytes, *gpu_rates)
    cpu = Processor(name, *ram_total_and_free(), *cpu_rates)
    return Hardware(
        cpu, threads, build, disk_rates[0] if disk_rates else _UNMEASURED_DISK_RATE, card
    )


def _disk_rates(weights: Path) -> list[float]:
    """Before a download there is no weight file, but torch's own library may lie on the same disk."""
    for path in (weights, *Path(torch.__file__).parent.glob("lib/*torch_cpu*")):
        if (
            path.is_file()
            and path.stat().st_dev == weights.stat().st_dev
            and (rate := rates.disk_rate(path))
        ):
            return [
                max(rate, rates.disk_rate(path) or 0)
            ]  # it is remembered, so one bad moment must not decide
    return []


def _remembered(
    key: str, measure: Callable[[], list[float]], count: int, remeasure: bool
) -> list[float]:
    path = host_limits.cache_folder() / "rates-v1.json"
    known = {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        known = dict(json.loads(path.read_text()))
        if not remeasure and len(known.get(key, [])) == count and min(known[key]) > 0:
            return list(known[key])
    measured = measure()
    with contextlib.suppress(OSError):  # a read-only home only costs the measuring again
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(known | {key: measured}, indent=1))
        draft.replace(path)
    return measured


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
