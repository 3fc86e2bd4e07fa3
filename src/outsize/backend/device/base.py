"""What the rest of outsize may ask of an accelerator. A job on the CPU alone has none."""

from contextlib import AbstractContextManager
from typing import Protocol

import torch


class Fence(Protocol):
    """A point in a device's queue of work, such as a CUDA event."""

    def synchronize(self) -> None:
        """Block the calling thread until everything queued before this point has finished."""


class Graph(Protocol):
    """Launches that are captured once without being run, such as a CUDA graph."""

    def capture_end(self) -> None:
        """Stop capturing."""

    def replay(self) -> None:
        """Queue all the launches, on the memory that they were captured with."""


class Accelerator(Protocol):
    """A device with its own memory, whose copies and compute finish after their calls return."""

    name: str
    torch_device: torch.device
    supports_bfloat16: bool
    capability: tuple[int, int]
    """NVIDIA's compute capability, such as (8, 6)."""
    cache_bytes: int
    """The size of its last level of cache."""
    total_bytes: int
    free_bytes: int
    """How much the process could use when it started, `context_bytes` included."""
    context_bytes: int
    """What the driver and its libraries take before any tensor exists."""

    def limit(self, budget_bytes: int, runtime_bytes: int) -> None:
        """Make any allocation fail that would take the process past `budget_bytes`.

        `runtime_bytes` of those are kept for the context, and for code that loads later. Until
        `release`, later calls change nothing.
        """

    def allocate(self, num_bytes: int) -> torch.Tensor:
        """Return a uint8 tensor on the device, with undefined contents."""

    def pin(self, host: torch.Tensor, *, in_pieces: bool = False) -> None:
        """Pin a tensor in RAM until `release`, so that copies from it run at the link's speed.

        With `in_pieces`, as much is pinned as the driver allows, and only `copy` may send it.
        """

    def computing(self) -> AbstractContextManager[None]:
        """Return the context in which to load a model, and to run each of its forward steps.

        Whatever the thread and the caller's stream, the work in it goes to one queue.
        """

    def begin_graph(self) -> Graph:
        """Start to capture what this thread queues within `computing`.

        All graphs share the memory of the tensors that they free, so only one may run at a time.
        """

    def fence(self) -> Fence:
        """Return a fence at the end of the compute that has been queued so far."""

    def copy(self, target: torch.Tensor, source: torch.Tensor, after: Fence | None = None) -> Fence:
        """Start a copy that overlaps with compute, once `after` has passed.

        Neither tensor is safe to use until the returned fence has passed.
        """

    def lane(self) -> AbstractContextManager[None]:
        """Put the work that this thread queues in the block on a stream of its own.

        That work overlaps with compute, and has finished when the block ends.
        """

    def peak_bytes(self) -> int:
        """Return the most device memory that the process has held."""

    def release(self) -> None:
        """Undo `pin` and `limit`, and hand freed memory back to the driver."""
