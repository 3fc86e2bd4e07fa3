"""The kernels on an NVIDIA GPU. The modules here launch the Triton programs in programs/."""

from outsize.backend.kernels.gpu.kernels import TritonKernels

__all__ = ["TritonKernels"]
