"""Describes this machine to the planner.

Speeds are measured once and kept in a cache file, so that a plan repeats from run to run.
"""

import contextlib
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
from outsize.backend.machine_cache import read_cache, update_cache
from outsize.planner.hardware import Hardware, Processor
from outsize.utils import host_limits

_CACHE_NAME = "rates-v1.json"
_DEFAULT_DISK_BYTES_PER_SECOND = 1e9  # For a disk with no file that is large enough to measure.
_RATES_PER_PROCESSOR = 3


def ram_total_and_free() -> tuple[int, int]:
    """Return the total bytes of RAM, and how many this process could hold, counting its own."""
    total_bytes, available_bytes = host_limits.ram_total_and_available()
    return total_bytes, min(total_bytes, available_bytes + host.private_bytes())


def cpu_kernels(threads: int) -> Kernels:
    """Return the best native kernels for this CPU, or the PyTorch ones if none were built."""
    builds = list(usable_builds().values())
    return CompiledKernels(builds[-1], threads) if builds else PortableKernels()


def probe(gpu: Accelerator | None, weights: Path, *, remeasure: bool = False) -> Hardware:
    """Describe the CPU, the GPU and the disk, measuring any speed that is not in the cache.

    `weights` is a weight file, or the folder that will hold them. As a side effect, torch's threads
    are lowered to the container's quota of cores.
    """
    quota = host_limits.core_quota()
    if quota and quota < torch.get_num_threads():
        torch.set_num_threads(quota)
    num_threads = torch.get_num_threads()
    cpu_name = _cpu_name()
    best_build = next(reversed(usable_builds()), None)

    cpu_rates = _cached_rates(
        f"{cpu_name} x{num_threads} {best_build}",
        lambda: rates.cpu_rates(cpu_kernels(num_threads)),
        num_rates=_RATES_PER_PROCESSOR,
        remeasure=remeasure,
    )
    disk_rates = _cached_rates(
        f"disk {weights.stat().st_dev}",
        lambda: _measure_disk(weights),
        num_rates=1,
        remeasure=remeasure,
    )
    gpu_processor = _probe_gpu(gpu, remeasure) if gpu else None
    total_bytes, free_bytes = ram_total_and_free()
    return Hardware(
        cpu=Processor(cpu_name, total_bytes, free_bytes, *cpu_rates),
        threads=num_threads,
        kernels=best_build,
        disk_rate=disk_rates[0] if disk_rates else _DEFAULT_DISK_BYTES_PER_SECOND,
        gpu=gpu_processor,
    )


def _probe_gpu(gpu: Accelerator, remeasure: bool) -> Processor:
    gpu_rates = _cached_rates(
        f"{gpu.name} past its cache",
        lambda: rates.gpu_rates(gpu, PortableKernels()),
        num_rates=_RATES_PER_PROCESSOR,
        remeasure=remeasure,
    )
    gpu.release()
    return Processor(gpu.name, gpu.total_bytes, gpu.free_bytes, *gpu_rates)


def _measure_disk(weights: Path) -> list[float]:
    """Return the read rate of the disk that holds `weights` as a list of one, or of none."""
    # Before a download there is no weight file, but torch's own library may lie on the same disk.
    torch_libraries = Path(torch.__file__).parent.glob("lib/*torch_cpu*")
    for path in (weights, *torch_libraries):
        if not path.is_file() or path.stat().st_dev != weights.stat().st_dev:
            continue
        if first_rate := rates.disk_rate(path):
            # The result is cached, so one bad moment must not decide it.
            second_rate = rates.disk_rate(path) or 0
            return [max(first_rate, second_rate)]
    return []


def _cached_rates(
    key: str, measure: Callable[[], list[float]], *, num_rates: int, remeasure: bool
) -> list[float]:
    """Return the rates that the cache has for `key`, or else measure and cache them."""
    cached = read_cache(_CACHE_NAME).get(key, [])
    with contextlib.suppress(TypeError):  # The entry is damaged.
        if not remeasure and len(cached) == num_rates and min(cached) > 0:
            return list(cached)
    measured = measure()
    update_cache(_CACHE_NAME, {key: measured})
    return measured


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
