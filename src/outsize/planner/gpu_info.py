"""What a plan needs to know about a GPU. It takes no torch, and no GPU."""

from typing import NamedTuple, Protocol

from outsize.utils.units import MiB


class Gpu(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def total_bytes(self) -> int: ...
    @property
    def free_bytes(self) -> int: ...
    @property
    def context_bytes(self) -> int: ...
    @property
    def supports_bfloat16(self) -> bool: ...


class GpuInfo(NamedTuple):
    """A GPU that this process has not started."""

    number: int
    name: str
    total_bytes: int
    free_bytes: int
    supports_bfloat16: bool
    context_bytes: int = 600 * MiB
