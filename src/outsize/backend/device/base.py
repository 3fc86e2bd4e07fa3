"""What the rest of outsize may ask of an accelerator. On the CPU alone there is none."""

from contextlib import AbstractContextManager
from typing import Protocol

import torch


class Fence(Protocol):
    """A point in a device's queue of work."""

    def synchronize(self) -> None:
        """Blocks the calling thread until everything before the point has finished."""


class Accelerator(Protocol):
    """A second pool of memory, whose copies and arithmetic finish later than the calls that start them."""

    name: str
    torch_device: torch.device
    supports_bfloat16: bool
    total_bytes: int
    free_bytes: int
    """What the process could be charged at the start, `context_bytes` included."""
    context_bytes: int
    """What the driver and libraries charge before any tensor exists."""

    def limit(self, budget_bytes: int) -> None:
        """Makes an allocation past the budget fail instead of succeed."""

    def allocate(self, num_bytes: int) -> torch.Tensor:
        """Bytes on the device, with undefined contents."""

    def pin(self, host: torch.Tensor) -> None:
        """Lets copies from `host` run at the link's speed, until `release`."""

    def fence(self) -> Fence:
        """The end of the arithmetic queued so far."""

    def copy(self, target: torch.Tensor, source: torch.Tensor, after: Fence | None = None) -> Fence:
        """Copies beside the arithmetic, once `after` has passed. Neither tensor is safe to use until the result has."""

    def lane(self) -> AbstractContextManager[None]:
        """What this thread queues in the block runs beside the arithmetic, and has finished when the block ends."""

    def peak_bytes(self) -> int:
        """The most that the process has been charged."""

    def release(self) -> None:
        """Undoes `pin` and `limit`, and hands freed memory back to the driver."""
