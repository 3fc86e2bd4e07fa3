"""Which kernels serve a GPU."""

from importlib.util import find_spec

from outsize.device.base import Accelerator
from outsize.device.card import Card, Gpu
from outsize.device.cuda import Cuda
from outsize.kernels.base import Kernels
from outsize.kernels.gpu import TritonKernels
from outsize.kernels.portable import PortableKernels


def uses_triton(gpu: Gpu) -> bool:
    """A card on another machine is taken to have it."""
    return isinstance(gpu, Card) or (isinstance(gpu, Cuda) and find_spec("triton") is not None)


def gpu_kernels(gpu: Accelerator) -> Kernels:
    return TritonKernels() if uses_triton(gpu) else PortableKernels()
