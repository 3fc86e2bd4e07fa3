"""Short measurements of speed, small enough to run inside the smallest budget.

A processor has three rates, all per second, which `Processor` in the planner describes:
`flop_rate`, `memory_rate` and `feed_rate`.
"""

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
from outsize.utils.integers import round_down
from outsize.utils.units import MiB

_CPU_WEIGHT_BYTES = 8 * MiB
_CPU_WEIGHT_INPUTS = 2048
_CPU_PREFILL_TOKENS = 256

_MIN_GPU_WEIGHT_BYTES = 96 * MiB
_GPU_WEIGHT_CACHES = 4  # A weight that fits the cache would be read faster than VRAM can.
_GPU_WEIGHT_INPUTS = 8192
_GPU_PREFILL_TOKENS = 512
_GPU_COPY_BYTES = 16 * MiB
_GPU_CALLS_PER_WAIT = 16  # One call takes less time than waking up after it does.

_DISK_READERS = 2
_DISK_READ_BYTES = 4 * MiB
_MIN_DISK_READS = 8
_MAX_DISK_READS = 32
_MAX_DISK_SECONDS = 1.0


def cpu_rates(kernels: Kernels) -> list[float]:
    """Measure the CPU's `flop_rate`, `memory_rate` and `feed_rate`."""
    weight = allocate_host(_CPU_WEIGHT_BYTES).view(torch.bfloat16).view(-1, _CPU_WEIGHT_INPUTS)
    weight.fill_(1)

    def evict_weight() -> None:
        if isinstance(kernels, CompiledKernels):
            kernels.evict(weight)

    def matmul_seconds(num_tokens: int, repeats: int) -> float:
        matmul = _bind_matmul(kernels, weight, num_tokens)
        return _typical_seconds(matmul, repeats, before_each=evict_weight)

    flops = 2 * _CPU_PREFILL_TOKENS * weight.numel()
    flop_rate = flops / matmul_seconds(_CPU_PREFILL_TOKENS, repeats=10)
    memory_rate = weight.nbytes / matmul_seconds(1, repeats=40)
    feed_rate = memory_rate / 2  # From the page cache, each byte is copied before it is used.
    return [flop_rate, memory_rate, feed_rate]


def gpu_rates(gpu: Accelerator, kernels: Kernels) -> list[float]:
    """Measure a GPU's `flop_rate`, `memory_rate` and `feed_rate`. Call `gpu.release` afterwards."""
    weight_bytes = max(_MIN_GPU_WEIGHT_BYTES, _GPU_WEIGHT_CACHES * gpu.cache_bytes)
    vram = gpu.allocate(round_down(weight_bytes, MiB))
    ram = allocate_host(_GPU_COPY_BYTES)
    weight = vram.view(torch.float16).view(-1, _GPU_WEIGHT_INPUTS).fill_(0.01)

    prefill_seconds = _gpu_seconds(gpu, _bind_matmul(kernels, weight, _GPU_PREFILL_TOKENS))
    decode_seconds = _gpu_seconds(gpu, _bind_matmul(kernels, weight, 1))
    gpu.pin(ram)
    copy_seconds = _gpu_seconds(gpu, lambda: gpu.copy(vram[:_GPU_COPY_BYTES], ram))

    flop_rate = 2 * _GPU_PREFILL_TOKENS * weight.numel() / prefill_seconds
    memory_rate = weight.nbytes / decode_seconds
    feed_rate = _GPU_COPY_BYTES / copy_seconds
    return [flop_rate, memory_rate, feed_rate]


def disk_rate(path: Path) -> float | None:
    """Measure the bytes per second of direct reads from the start of a file, two at a time.

    Return None if the file is too small to tell.
    """
    num_reads = min(path.stat().st_size // _DISK_READ_BYTES, _MAX_DISK_READS)
    num_reads = round_down(num_reads, _DISK_READERS)
    if num_reads < _MIN_DISK_READS:
        return None
    deadline = time.perf_counter() + _MAX_DISK_SECONDS

    def read_share(reader: int) -> int:
        """Do every other read until the deadline, but at least one. Return the bytes read."""
        buffer = allocate_host(_DISK_READ_BYTES + 2 * ALIGNMENT)
        bytes_read = 0
        for index in range(reader, num_reads, _DISK_READERS):
            offset = index * _DISK_READ_BYTES
            extent = Extent.dense(str(path), offset, torch.uint8, [_DISK_READ_BYTES])
            files[extent.file].read_direct(extent, buffer)
            bytes_read += _DISK_READ_BYTES
            if time.perf_counter() >= deadline:
                break
        return bytes_read

    with WeightFiles([str(path)]) as files, ThreadPoolExecutor(_DISK_READERS) as pool:
        start = time.perf_counter()
        total_bytes = sum(pool.map(read_share, range(_DISK_READERS)))
        return total_bytes / (time.perf_counter() - start)


def _bind_matmul(kernels: Kernels, weight: torch.Tensor, num_tokens: int) -> Callable[[], None]:
    """Return a function that multiplies `num_tokens` tokens by `weight`."""
    num_outputs, num_inputs = weight.shape
    x = weight.new_ones((num_tokens, num_inputs))
    out = weight.new_empty((num_tokens, num_outputs))
    return partial(kernels.matmul, x, kernels.prepare(weight), out, bias=None, add=False)


def _gpu_seconds(gpu: Accelerator, queue_work: Callable[[], Fence | None]) -> float:
    """Time one call of `queue_work`, which returns a fence unless it uses the compute stream."""

    def queue_and_wait() -> None:
        fences = [queue_work() for _ in range(_GPU_CALLS_PER_WAIT)]
        last_fence = fences[-1] or gpu.fence()
        last_fence.synchronize()

    return _typical_seconds(queue_and_wait, repeats=5) / _GPU_CALLS_PER_WAIT


def _typical_seconds(
    work: Callable[[], object], repeats: int, before_each: Callable[[], object] = lambda: None
) -> float:
    """Time `work`, and return the 20th percentile: other load on the machine only adds time."""
    durations = []
    for _ in range(repeats):
        before_each()
        start = time.perf_counter()
        work()
        durations.append(time.perf_counter() - start)
    return sorted(durations)[repeats // 5]
