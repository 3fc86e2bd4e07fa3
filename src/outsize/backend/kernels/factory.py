"""Which kernels serve a GPU."""

from importlib.util import find_spec

from outsize.backend.device.base import Accelerator
from outsize.backend.device.cuda import Cuda
from outsize.backend.kernels.base import Kernels
from outsize.backend.kernels.gpu import TritonKernels
from outsize.backend.kernels.portable import PortableKernels
from outsize.planner.gpu_info import Gpu, GpuInfo


def uses_triton(gpu: Gpu) -> bool:
    """A card on another machine is taken to have it."""
    return isinstance(gpu, GpuInfo) or (isinstance(gpu, Cuda) and find_spec("triton") is not None)


def gpu_kernels(gpu: Accelerator) -> Kernels:
    return TritonKernels() if uses_triton(gpu) else PortableKernels()
