"""Chooses the kernels for a GPU."""

from importlib.util import find_spec

from outsize.backend.device.base import Accelerator
from outsize.backend.device.cuda import Cuda
from outsize.backend.kernels.base import Kernels
from outsize.backend.kernels.gpu import TritonKernels
from outsize.backend.kernels.portable import PortableKernels
from outsize.planner.gpu_info import Gpu, GpuInfo


def uses_triton(gpu: Gpu) -> bool:
    """Return whether attention on this GPU runs in Triton."""
    if isinstance(gpu, GpuInfo):  # It may be on another machine, which is assumed to have Triton.
        return True
    return isinstance(gpu, Cuda) and find_spec("triton") is not None


def gpu_kernels(gpu: Accelerator) -> Kernels:
    """Return the Triton kernels if this GPU can use them, or else the PyTorch ones."""
    return TritonKernels() if uses_triton(gpu) else PortableKernels()
