"""Which kernels serve a GPU."""

from outsize.device.base import Accelerator
from outsize.kernels.base import Kernels
from outsize.kernels.portable import PortableKernels


def gpu_kernels(gpu: Accelerator) -> Kernels:
    return PortableKernels()
