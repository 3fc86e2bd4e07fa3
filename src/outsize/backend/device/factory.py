"""Chooses the device that runs a job."""

import os

import torch

from outsize.backend.device import cuda, host, nvml
from outsize.backend.device.base import Accelerator
from outsize.errors import BudgetError, InputError, first_line
from outsize.utils.reporter import Reporter
from outsize.utils.units import GiB, format_size, size_flag

# RAM for CUDA's runtime, cuBLAS and our staging buffers. It cannot be measured without being spent,
# so the choice rests on this figure, and the plan then uses the measured one.
CUDA_HOST_BYTES = 5 * GiB // 4


def choose_accelerator(device: str, ram_bytes: int, reporter: Reporter) -> Accelerator | None:
    """Start and return the GPU, or return None to run on the CPU.

    `device` is "cpu", "cuda" or "auto", and `ram_bytes` is the budget. If the GPU cannot be used,
    "cuda" raises an error, and "auto" warns that an installed GPU is left idle.
    """
    if device == "cpu":
        return None
    needed_bytes = _ram_needed_with_cuda()
    gpu_names = _installed_gpu_names()
    if torch.version.cuda is None and torch.version.hip is None:
        reason = (
            f"torch {torch.__version__} is built without CUDA; "
            "pytorch.org/get-started has builds with it"
        )
    elif gpu_names and needed_bytes > ram_bytes:
        reason = (
            f"with CUDA's runtime it takes --ram {size_flag(needed_bytes)}, "
            f"and the budget is {format_size(ram_bytes)}"
        )
        if device == "cuda":
            raise BudgetError(f"Cannot use the GPU: {reason}. Raise --ram, or use --device cpu.")
    elif not torch.cuda.is_available():
        reason = (
            f"torch {torch.__version__} finds no GPU with a driver for CUDA {torch.version.cuda}"
        )
    else:
        try:
            return cuda.Cuda(reporter)
        except RuntimeError as error:
            reason = first_line(error).rstrip(".")

    if device == "cuda":
        raise InputError(f"--device cuda cannot be used: {reason}.")
    if gpu_names:
        reporter.warn(f"Using the CPU, not the {gpu_names[0]}: {reason}.")
    return None


def _ram_needed_with_cuda() -> int:
    """Return the bytes of RAM that this process will hold once CUDA has started."""
    needed_bytes = host.resident_bytes()
    if not torch.cuda.is_initialized():
        needed_bytes += CUDA_HOST_BYTES
    return needed_bytes


def _installed_gpu_names() -> list[str]:
    """Return the names of this machine's GPUs, unless the user has hidden them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    return nvml.gpu_names()
