"""Short measurements of speed, small enough to run inside the least budget."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from outsize.backend.device.base import Accelerator, Fence
from outsize.backend.device.host import allocate_host
from outsize.backend.kernels.base import Kernels
from outsize.backend.kernels.compiled import CompiledKernels
from outsize.checkpoint.stored_tensor import Extent
from outsize.checkpoint.weight_files import ALIGNMENT, WeightFiles
from outsize.utils.units import MiB

_WIDTH = 2048
_READ_BYTES = 4 * MiB
_QUEUED = 16


def _seconds(
    work: Callable[[], object], repeats: int, before: Callable[[], object] = lambda: None
) -> float:
    times = []
    for _ in range(repeats):
        before()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return sorted(times)[repeats // 5]  # other work on the machine only ever adds time


def _matmul_seconds(kernels: Kernels, weight: torch.Tensor, num_tokens: int, repeats: int) -> float:
    x, out = (
        weight.new_ones((num_tokens, weight.shape[1])),
        weight.new_empty((num_tokens, len(weight))),
    )
    multiply = partial(kernels.matmul, x, kernels.prepare(weight), out, None, False)
    if isinstance(kernels, CompiledKernels):
        return _seconds(multiply, repeats, before=lambda: kernels.evict(weight))
    return _seconds(multiply, repeats)


def cpu_rates(kernels: Kernels) -> list[float]:
    """`flop_rate`, `memory_rate` and `feed_rate`."""
    weight = allocate_host(8 * MiB).view(torch.bfloat16).view(-1, _WIDTH).fill_(1)
    flop_rate = 2 * 256 * weight.numel() / _matmul_seconds(kernels, weight, 256, 10)
    memory_rate = weight.nbytes / _matmul_seconds(kernels, weight, 1, 40)
    return [
        flop_rate,
        memory_rate,
        memory_rate / 2,
    ]  # from the page cache, each byte is copied first


def gpu_rates(gpu: Accelerator, kernels: Kernels) -> list[float]:
    """`flop_rate`, `memory_rate` and `feed_rate`."""
    data, host = gpu.allocate(96 * MiB), allocate_host(16 * MiB)
    weight = data.view(torch.float16).view(-1, 4 * _WIDTH).fill_(0.01)

    def queued_seconds(work: Callable[[], Fence | None]) -> float:
        """One call takes less time than waking up after it does, so many are queued for each wait."""
        return (
            _seconds(lambda: ([work() for _ in range(_QUEUED)][-1] or gpu.fence()).synchronize(), 5)
            / _QUEUED
        )

    def matmul_seconds(num_tokens: int) -> float:
        x, out = (
            weight.new_ones((num_tokens, weight.shape[1])),
            weight.new_empty((num_tokens, len(weight))),
        )
        return queued_seconds(partial(kernels.matmul, x, kernels.prepare(weight), out, None, False))

    compute, memory = matmul_seconds(512), matmul_seconds(1)
    gpu.pin(host)
    copy = queued_seconds(lambda: gpu.copy(data[: len(host)], host))
    return [2 * 512 * weight.numel() / compute, weight.nbytes / memory, len(host) / copy]


def disk_rate(path: Path) -> float | None:
    """Direct reads from the start of a file, two at a time. None if it is too small to tell."""
    count = min(path.stat().st_size // _READ_BYTES, 32) // 2 * 2
    if count < 8:
        return None
    deadline = time.perf_counter() + 1

    def read_half(half: int) -> int:
        buffer, done = allocate_host(_READ_BYTES + 2 * ALIGNMENT), 0
        while done < count // 2 and (done == 0 or time.perf_counter() < deadline):
            extent = Extent.dense(
                str(path), (2 * done + half) * _READ_BYTES, torch.uint8, [_READ_BYTES]
            )
            files[extent.file].read_direct(extent, buffer)
            done += 1
        return done

    with WeightFiles([str(path)]) as files, ThreadPoolExecutor(2) as pool:
        start = time.perf_counter()
        return sum(pool.map(read_half, (0, 1))) * _READ_BYTES / (time.perf_counter() - start)
