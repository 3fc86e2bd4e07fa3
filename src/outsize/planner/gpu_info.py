"""What a plan needs to know about a GPU. Describing one takes neither torch nor the GPU itself."""

from typing import NamedTuple, Protocol

from outsize.utils.units import MiB


class Gpu(Protocol):
    """A GPU that can be planned for, whether it is running or only described by a `GpuInfo`."""

    @property
    def name(self) -> str:
        """The name of the GPU's model."""

    @property
    def total_bytes(self) -> int:
        """The size of its VRAM."""

    @property
    def free_bytes(self) -> int:
        """The VRAM that this process could hold."""

    @property
    def context_bytes(self) -> int:
        """The VRAM that CUDA itself takes in this process."""

    @property
    def supports_bfloat16(self) -> bool:
        """Whether it computes in bfloat16."""


class GpuInfo(NamedTuple):
    """A `Gpu` that this process has not started."""

    number: int
    """Its index among the host's GPUs."""
    name: str
    total_bytes: int
    free_bytes: int
    supports_bfloat16: bool
    context_bytes: int = 600 * MiB
