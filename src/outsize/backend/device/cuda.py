"""NVIDIA GPUs: the one that this process computes on, and what is known of the others."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from outsize.backend.device import nvml
from outsize.backend.device.base import Fence
from outsize.planner.gpu_info import GpuInfo
from outsize.utils.units import MiB

_MAX_BARE_CONTEXT_BYTES = 600 * MiB
_FIRST_ARCHITECTURE_WITH_BFLOAT16 = 8  # This is Ampere's major compute capability.
_HIGH_STREAM_PRIORITY = -1


class Cuda:
    """Implements `Accelerator` on torch's current CUDA device.

    Creating it starts CUDA's runtime, which takes RAM as well as VRAM.
    """

    def __init__(self) -> None:
        self.torch_device = torch.device("cuda", torch.cuda.current_device())
        properties = torch.cuda.get_device_properties(self.torch_device)
        self.name: str = properties.name
        self.supports_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        self._uuid = _nvml_uuid(properties)
        self._copy_stream = torch.cuda.Stream(self.torch_device)
        self._compute_stream = torch.cuda.current_stream(self.torch_device)
        self._per_thread = threading.local()
        self._pinned: list[torch.Tensor] = []

        free_bytes_before, self.total_bytes = torch.cuda.mem_get_info(self.torch_device)
        self._load_libraries()
        free_bytes_after, _ = torch.cuda.mem_get_info(self.torch_device)
        # In a container NVML may not know our process, and then an estimate has to do.
        estimated_bytes = free_bytes_before - free_bytes_after + _MAX_BARE_CONTEXT_BYTES
        self.context_bytes = nvml.own_process_bytes(self._uuid) or estimated_bytes
        self.free_bytes = free_bytes_after + self.context_bytes
        self._reserved_bytes_at_start = torch.cuda.memory_reserved(self.torch_device)
        torch.cuda.reset_peak_memory_stats(self.torch_device)

    def _load_libraries(self) -> None:
        """Use cuBLAS and the attention kernels once, so that they load and the plan counts them."""
        dtypes = [torch.float32, torch.float16]
        if self.supports_bfloat16:
            dtypes.append(torch.bfloat16)
        for dtype in dtypes:
            x = torch.ones(1, 2, 64, 64, dtype=dtype, device=self.torch_device)
            F.linear(x, x[0, 0], x[0, 0, 0]).softmax(-1)
            F.scaled_dot_product_attention(x, x, x, attn_mask=x @ x)
            F.scaled_dot_product_attention(x, x, x)
        torch.cuda.synchronize(self.torch_device)
        torch.cuda.empty_cache()

    def limit(self, budget_bytes: int) -> None:
        """Cap torch's allocator at what the budget leaves after the context."""
        allocator_bytes = budget_bytes - self.context_bytes + self._reserved_bytes_at_start
        fraction = min(1.0, allocator_bytes / self.total_bytes)
        torch.cuda.set_per_process_memory_fraction(fraction, self.torch_device)

    def allocate(self, num_bytes: int) -> torch.Tensor:
        """Return a uint8 tensor in VRAM, with undefined contents."""
        return torch.empty(num_bytes, dtype=torch.uint8, device=self.torch_device)

    def pin(self, host: torch.Tensor) -> None:
        """Pin a tensor in place. torch's pinned allocator would round it up to a power of two."""
        if host.nbytes:
            status = torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0)
            torch.cuda.check_error(status)
            self._pinned.append(host)

    def fence(self) -> Fence:
        """Record an event on the compute stream."""
        return _record_event(self._compute_stream)

    def copy(self, target: torch.Tensor, source: torch.Tensor, after: Fence | None = None) -> Fence:
        """Wait for `after`, queue the copy on the copy stream, and record an event behind it."""
        if after:
            after.synchronize()
        with torch.cuda.stream(self._copy_stream):
            target.copy_(source, non_blocking=True)
        return _record_event(self._copy_stream)

    @contextlib.contextmanager
    def lane(self) -> Iterator[None]:
        """Run the block on this thread's own stream, and wait for that stream at its end."""
        if not hasattr(self._per_thread, "stream"):
            torch.cuda.set_device(self.torch_device)
            self._per_thread.stream = torch.cuda.Stream(
                self.torch_device, priority=_HIGH_STREAM_PRIORITY
            )
        stream = self._per_thread.stream
        with torch.cuda.stream(stream):
            yield
        _record_event(stream).synchronize()

    def peak_bytes(self) -> int:
        """Return the peak by torch's count, or what the driver counts now if that is more."""
        max_reserved_bytes = torch.cuda.max_memory_reserved(self.torch_device)
        tensor_bytes = max_reserved_bytes - self._reserved_bytes_at_start
        return max(self.context_bytes + tensor_bytes, nvml.own_process_bytes(self._uuid))

    def release(self) -> None:
        """Wait for all queued work, undo `pin` and `limit`, and empty torch's cache."""
        torch.cuda.synchronize(self.torch_device)
        while self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._pinned.pop().data_ptr())
        torch.cuda.set_per_process_memory_fraction(1.0, self.torch_device)
        torch.cuda.empty_cache()


def other_cards() -> list[GpuInfo]:
    """Describe the GPUs that torch sees besides the current one, without taking memory on them.

    The one with the most free VRAM comes first.
    """
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    numbers = [number for number in range(torch.cuda.device_count()) if number != current]
    gpus = [_describe_gpu(number) for number in numbers]
    return sorted(gpus, key=lambda gpu: (-gpu.free_bytes, gpu.number))


def _describe_gpu(number: int) -> GpuInfo:
    properties = torch.cuda.get_device_properties(number)
    free_bytes = nvml.free_bytes(_nvml_uuid(properties))
    if free_bytes is None:
        free_bytes = properties.total_memory
    return GpuInfo(
        number=number,
        name=properties.name,
        total_bytes=properties.total_memory,
        free_bytes=min(free_bytes, properties.total_memory),
        supports_bfloat16=properties.major >= _FIRST_ARCHITECTURE_WITH_BFLOAT16,
    )


def _nvml_uuid(properties: Any) -> str:
    """Return NVML's name for the GPU that torch's device properties describe."""
    return f"GPU-{properties.uuid}"


def _record_event(stream: torch.cuda.Stream) -> Fence:
    # A thread that waits for a blocking event sleeps, and leaves its core to others.
    event = torch.cuda.Event(blocking=True)
    event.record(stream)
    return event
