"""NVIDIA GPUs: the one that this process computes on, and what is known of the others."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
import torch.nn.functional as F

from outsize.backend.device import nvml
from outsize.backend.device.base import Fence, Graph
from outsize.backend.device.pinning import PinnedMemory
from outsize.errors import OutsizeError
from outsize.planner.gpu_info import GpuInfo
from outsize.utils.reporter import Reporter
from outsize.utils.units import MiB, format_size

_MAX_BARE_CONTEXT_BYTES = 600 * MiB
_MAX_LIBRARY_BYTES = 512 * MiB
_FIRST_ARCHITECTURE_WITH_BFLOAT16 = 8  # This is Ampere's major compute capability.
_HIGH_STREAM_PRIORITY = -1
_LAUNCHER_VARIABLES = ("LOCAL_RANK", "SLURM_LOCALID")


class Cuda:
    """Implements `Accelerator` on the GPU that `_choose_device` picks.

    Creating it starts CUDA's runtime, which takes RAM as well as VRAM.
    """

    _caps: ClassVar[dict[torch.device, dict[object, float]]] = {}
    """The caps on each GPU's allocator by their owners, the one in force last.

    torch has one cap for the whole process, which all loaded models therefore share.
    """

    def __init__(self, reporter: Reporter | None = None) -> None:
        self.torch_device = _choose_device()
        properties = torch.cuda.get_device_properties(self.torch_device)
        self.name: str = properties.name
        self.capability: tuple[int, int] = (properties.major, properties.minor)
        self.cache_bytes: int = properties.L2_cache_size
        self.supports_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        self._uuid = _nvml_uuid(properties)
        self._copy_stream = torch.cuda.Stream(self.torch_device)
        self._compute_stream = torch.cuda.Stream(self.torch_device)
        self._graph_pool: Any = None
        self._first_graph: Graph | None = None
        self._per_thread = threading.local()
        self._pinned = PinnedMemory(self.torch_device, reporter or Reporter())

        free_bytes_before, self.total_bytes = torch.cuda.mem_get_info(self.torch_device)
        with self._on(self._compute_stream):
            self._load_libraries()
        free_bytes_after, _ = torch.cuda.mem_get_info(self.torch_device)
        # In a container NVML may not know our process, and then an estimate has to do. It includes
        # whatever other processes took or freed meanwhile, so it is held to what is plausible.
        library_bytes = min(max(free_bytes_before - free_bytes_after, 0), _MAX_LIBRARY_BYTES)
        used_bytes = self.total_bytes - free_bytes_after
        estimated_bytes = min(library_bytes + _MAX_BARE_CONTEXT_BYTES, used_bytes)
        self.context_bytes: int = nvml.own_process_bytes(self._uuid) or estimated_bytes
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

    def limit(self, budget_bytes: int, runtime_bytes: int) -> None:
        """Cap torch's allocator at what the budget leaves after the runtime."""
        outside_bytes = max(runtime_bytes, self.context_bytes)
        allocator_bytes = budget_bytes - outside_bytes + self._reserved_bytes_at_start
        caps = self._caps.setdefault(self.torch_device, {})
        if not caps:
            caps["user"] = torch.cuda.get_per_process_memory_fraction(self.torch_device)
        caps.setdefault(self, min(1.0, allocator_bytes / self.total_bytes))
        torch.cuda.set_per_process_memory_fraction(caps[self], self.torch_device)

    def _lift_limit(self) -> None:
        """Go back to the cap of the last model that is still loaded, or else to the user's own."""
        caps = self._caps.get(self.torch_device, {})
        if caps.pop(self, None) is None:
            return
        *_, latest_fraction = caps.values()
        torch.cuda.set_per_process_memory_fraction(latest_fraction, self.torch_device)
        if len(caps) == 1:
            caps.clear()

    def allocate(self, num_bytes: int) -> torch.Tensor:
        """Return a uint8 tensor in VRAM, with undefined contents."""
        return torch.empty(num_bytes, dtype=torch.uint8, device=self.torch_device)

    def pin(self, host: torch.Tensor, *, in_pieces: bool = False) -> None:
        """Pin a tensor in place, or warn if the driver refuses."""
        with torch.cuda.device(self.torch_device):
            self._pinned.pin(host, in_pieces)

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Run the block on our own stream, in order with the work on the caller's."""
        callers_stream = torch.cuda.current_stream(self.torch_device)
        with self._on(self._compute_stream):
            self._compute_stream.wait_stream(callers_stream)
            try:
                yield
            except torch.OutOfMemoryError as error:
                raise OutsizeError(self._explain_out_of_memory()) from error
            finally:
                callers_stream.wait_stream(self._compute_stream)

    def _explain_out_of_memory(self) -> str:
        free_bytes, _ = torch.cuda.mem_get_info(self.torch_device)
        taken_bytes = self.free_bytes - free_bytes - self.peak_bytes()
        if taken_bytes > 0:
            return (
                f"The {self.name} is out of memory, because other programs have taken "
                f"{format_size(taken_bytes)} more since the plan was made. "
                "Close them, or lower --vram."
            )
        return (
            f"The {self.name} is out of memory, although the plan left room. "
            "Lower --context, and please report this."
        )

    def begin_graph(self) -> Graph:
        """Start to capture the current stream. Other threads may go on copying meanwhile."""
        if self._graph_pool is None:
            self._graph_pool = torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
        # torch frees a pool for good once no graph uses it.
        self._first_graph = self._first_graph or graph
        return graph

    def fence(self) -> Fence:
        """Record an event on the stream that this thread's kernels go to."""
        return _record_event(torch.cuda.current_stream(self.torch_device))

    def copy(self, target: torch.Tensor, source: torch.Tensor, after: Fence | None = None) -> Fence:
        """Wait for `after`, queue the copy on the copy stream, and record an event behind it."""
        if after:
            after.synchronize()
        cuts = self._pinned.cuts(source)
        with self._on(self._copy_stream):
            for piece, part in zip(
                target.tensor_split(cuts), source.tensor_split(cuts), strict=True
            ):
                piece.copy_(part, non_blocking=True)
            return _record_event(self._copy_stream)

    @contextlib.contextmanager
    def lane(self) -> Iterator[None]:
        """Run the block on this thread's own stream, and wait for that stream at its end."""
        if not hasattr(self._per_thread, "stream"):
            self._per_thread.stream = torch.cuda.Stream(
                self.torch_device, priority=_HIGH_STREAM_PRIORITY
            )
        stream = self._per_thread.stream
        with self._on(stream):
            yield
            _record_event(stream).synchronize()

    @contextlib.contextmanager
    def _on(self, stream: torch.cuda.Stream) -> Iterator[None]:
        """Send this thread's work to a stream of our GPU.

        A new thread's device is card 0. Triton would launch there, and leaving torch's stream
        context would start CUDA there.
        """
        with torch.cuda.device(self.torch_device), torch.cuda.stream(stream):
            yield

    def peak_bytes(self) -> int:
        """Return the peak by torch's count, or what the driver counts now if that is more."""
        max_reserved_bytes = torch.cuda.max_memory_reserved(self.torch_device)
        tensor_bytes = max_reserved_bytes - self._reserved_bytes_at_start
        return max(self.context_bytes + tensor_bytes, nvml.own_process_bytes(self._uuid))

    def release(self) -> None:
        """Wait for all queued work, undo `pin` and `limit`, and empty torch's cache."""
        torch.cuda.synchronize(self.torch_device)
        self._pinned.unpin_all()
        self._lift_limit()
        self._graph_pool = self._first_graph = None
        torch.cuda.empty_cache()


def _choose_device() -> torch.device:
    """Return the GPU with the most free VRAM, unless the program or a launcher has a say."""
    is_launched = any(name in os.environ for name in _LAUNCHER_VARIABLES)
    if not (torch.cuda.is_initialized() or is_launched):
        gpus = [_describe_gpu(number) for number in range(torch.cuda.device_count())]
        torch.cuda.set_device(max(gpus, key=lambda gpu: gpu.free_bytes).number)
    return torch.device("cuda", torch.cuda.current_device())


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
