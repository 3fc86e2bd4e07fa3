"""One NVIDIA GPU."""

import contextlib
import os
import threading
from collections.abc import Iterator

import pynvml
import torch
import torch.nn.functional as F

from outsize.backend.device.base import Fence
from outsize.planner.gpu_info import GpuInfo


class Cuda:
    """Implements `Accelerator`. Creating it starts CUDA's runtime, which takes RAM as well as VRAM."""

    def __init__(self) -> None:
        self.torch_device = torch.device("cuda", torch.cuda.current_device())
        properties = torch.cuda.get_device_properties(self.torch_device)
        self.name: str = properties.name
        self.supports_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        self._uuid = f"GPU-{properties.uuid}"
        self._copies = torch.cuda.Stream(self.torch_device)
        self._compute = torch.cuda.current_stream(self.torch_device)
        self._lanes = threading.local()
        self._pinned: list[torch.Tensor] = []
        free_at_start, self.total_bytes = torch.cuda.mem_get_info(self.torch_device)
        self._load_libraries()
        free, _ = torch.cuda.mem_get_info(self.torch_device)
        # In a container NVML may not know our process. A bare context takes up to 600 MiB.
        self.context_bytes = self._charged_bytes() or free_at_start - free + (600 << 20)
        self.free_bytes = free + self.context_bytes
        self._reserved_at_start = torch.cuda.memory_reserved(self.torch_device)
        torch.cuda.reset_peak_memory_stats(self.torch_device)

    def _load_libraries(self) -> None:
        """cuBLAS and the attention kernels load on first use. Make that now, so that the plan can count them."""
        for dtype in [torch.float32, torch.float16] + [torch.bfloat16] * self.supports_bfloat16:
            x = torch.ones(1, 2, 64, 64, dtype=dtype, device=self.torch_device)
            F.linear(x, x[0, 0], x[0, 0, 0]).softmax(-1)
            F.scaled_dot_product_attention(x, x, x, attn_mask=x @ x)
            F.scaled_dot_product_attention(x, x, x)
        torch.cuda.synchronize(self.torch_device)
        torch.cuda.empty_cache()

    def _charged_bytes(self) -> int:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(
                pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
            )
            return sum(
                process.usedGpuMemory or 0 for process in processes if process.pid == os.getpid()
            )
        return 0

    def limit(self, budget_bytes: int) -> None:
        for_tensors = budget_bytes - self.context_bytes + self._reserved_at_start
        torch.cuda.set_per_process_memory_fraction(
            min(1.0, for_tensors / self.total_bytes), self.torch_device
        )

    def allocate(self, num_bytes: int) -> torch.Tensor:
        return torch.empty(num_bytes, dtype=torch.uint8, device=self.torch_device)

    def pin(self, host: torch.Tensor) -> None:
        # torch's own pinned allocator would round the size up to a power of two.
        if host.nbytes:
            torch.cuda.check_error(
                torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0)
            )
            self._pinned.append(host)

    def fence(self) -> Fence:
        return self._record(self._compute)

    def copy(self, target: torch.Tensor, source: torch.Tensor, after: Fence | None = None) -> Fence:
        if after:
            after.synchronize()
        with torch.cuda.stream(self._copies):
            target.copy_(source, non_blocking=True)
        return self._record(self._copies)

    @contextlib.contextmanager
    def lane(self) -> Iterator[None]:
        if not hasattr(self._lanes, "stream"):
            torch.cuda.set_device(self.torch_device)
            self._lanes.stream = torch.cuda.Stream(self.torch_device, priority=-1)
        with torch.cuda.stream(self._lanes.stream):
            yield
        self._record(self._lanes.stream).synchronize()

    @staticmethod
    def _record(stream: torch.cuda.Stream) -> Fence:
        event = torch.cuda.Event(blocking=True)
        event.record(stream)
        return event

    def peak_bytes(self) -> int:
        tensors = torch.cuda.max_memory_reserved(self.torch_device) - self._reserved_at_start
        return max(self.context_bytes + tensors, self._charged_bytes())

    def release(self) -> None:
        torch.cuda.synchronize(self.torch_device)
        while self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._pinned.pop().data_ptr())
        torch.cuda.set_per_process_memory_fraction(1.0, self.torch_device)
        torch.cuda.empty_cache()


def other_cards() -> list[GpuInfo]:
    """The GPUs that torch sees besides the current one, with the most free first. It takes no memory on them."""
    cards = []
    for number in set(range(torch.cuda.device_count())) - {
        torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    }:
        properties = torch.cuda.get_device_properties(number)
        free_bytes = properties.total_memory
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{properties.uuid}")
            free_bytes = min(free_bytes, pynvml.nvmlDeviceGetMemoryInfo(handle).free)
        cards.append(
            GpuInfo(
                number, properties.name, properties.total_memory, free_bytes, properties.major >= 8
            )
        )
    return sorted(cards, key=lambda card: (-card.free_bytes, card.number))


def installed_gpus() -> list[str]:
    """The names of the GPUs that the driver sees, whether or not torch can use them. Starts no CUDA runtime."""
    try:
        pynvml.nvmlInit()
        handles = [
            pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())
        ]
        return [str(pynvml.nvmlDeviceGetName(handle)) for handle in handles]
    except pynvml.NVMLError:
        return []
