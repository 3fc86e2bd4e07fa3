"""Chooses the kernels for a GPU."""

import warnings
from importlib.util import find_spec

import torch

from outsize.backend.device.base import Accelerator
from outsize.backend.device.cuda import Cuda
from outsize.backend.kernels.base import Kernels
from outsize.backend.kernels.gpu import TritonKernels
from outsize.backend.kernels.gpu.launcher import Launcher
from outsize.backend.kernels.gpu.samples import KernelSamples
from outsize.backend.kernels.portable import PortableKernels
from outsize.planner.gpu_info import Gpu, GpuInfo


def uses_triton(gpu: Gpu) -> bool:
    """Return whether this GPU runs our Triton programs."""
    if isinstance(gpu, GpuInfo):  # It may be on another machine, which is assumed to have Triton.
        return True
    return isinstance(gpu, Cuda) and find_spec("triton") is not None


def check_triton(gpu: Accelerator) -> dict[str, str | None]:
    """Return for each Triton kernel why it cannot be used on this GPU, or None if it can.

    The common kernels are checked afresh, and the others are as earlier runs found them.
    """
    if not uses_triton(gpu):
        return {"Triton": "it is not installed"}
    launcher = Launcher(gpu, rechecks=True)
    dtype = torch.bfloat16 if gpu.supports_bfloat16 else torch.float16
    with gpu.computing(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Triton cannot be used")
        KernelSamples(TritonKernels(launcher), gpu.torch_device, dtype).run_all()
    kept = launcher.kept_verdicts()
    return kept | {name: reason or kept.get(name) for name, reason in launcher.verdicts.items()}


def gpu_kernels(gpu: Accelerator) -> Kernels:
    """Return the Triton kernels if this GPU can use them, or else the PyTorch ones."""
    return TritonKernels(Launcher(gpu)) if uses_triton(gpu) else PortableKernels()
