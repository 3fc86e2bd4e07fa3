"""Which device runs the job."""

import os

import torch

from outsize.backend.device import cuda, host
from outsize.backend.device.base import Accelerator
from outsize.errors import BudgetError, InputError, first_line
from outsize.utils.reporter import Reporter
from outsize.utils.units import GiB, format_size, size_flag

# RAM for CUDA's runtime, cuBLAS and our staging buffers. It cannot be measured without being spent,
# so the choice rests on this figure, and the plan then uses the measured one.
CUDA_HOST_BYTES = 5 * GiB // 4


def choose_accelerator(device: str, ram_bytes: int, reporter: Reporter) -> Accelerator | None:
    """The GPU to use, or None for the CPU. `auto` says so when it passes a GPU over."""
    if device == "cpu":
        return None
    needed_bytes = host.resident_bytes() + (0 if torch.cuda.is_initialized() else CUDA_HOST_BYTES)
    gpus = [] if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") else cuda.installed_gpus()
    if torch.version.cuda is None and torch.version.hip is None:
        reason = f"torch {torch.__version__} is built without CUDA; pytorch.org/get-started has builds with it"
    elif gpus and needed_bytes > ram_bytes:
        reason = f"with CUDA's runtime it takes --ram {size_flag(needed_bytes)}, and the budget is {format_size(ram_bytes)}"
        if device == "cuda":
            raise BudgetError(f"Cannot use the GPU: {reason}. Raise --ram, or use --device cpu.")
    elif not torch.cuda.is_available():
        reason = (
            f"torch {torch.__version__} finds no GPU with a driver for CUDA {torch.version.cuda}"
        )
    else:
        try:
            return cuda.Cuda()
        except RuntimeError as error:
            reason = first_line(error).rstrip(".")
    if device == "cuda":
        raise InputError(f"--device cuda cannot be used: {reason}.")
    if gpus:
        reporter.warn(f"Using the CPU, not the {gpus[0]}: {reason}.")
    return None
