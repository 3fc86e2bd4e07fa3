"""Logs for the tests of `explain`."""

import io
from pathlib import Path

from outsize.planner.catalog.machines import find_machine
from outsize.planner.catalog.models import find_model
from outsize.tools.explain.diagnosis import diagnose

SAMPLES = Path(__file__).parents[3] / "docs" / "how-to" / "logs"


def explained(log, model=None, hardware=None):
    data = log if isinstance(log, bytes) else log.encode()
    return diagnose(
        io.BytesIO(data),
        model,
        model and find_model(model).dimensions(),
        hardware and find_machine(hardware),
    )


def first(log, model=None, hardware=None):
    return explained(log, model, hardware).causes[0]


def cuda(asked, total=80.0, free=0.05, allocated=79.0, idle=0.1, processes=""):
    """PyTorch's message since 2.1. All but `asked` are in GiB."""
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {asked}. GPU 0 has a total capacity of"
        f" {total:.2f} GiB of which {free:.2f} GiB is free. {processes}Of the allocated memory {allocated:.2f} GiB is"
        f" allocated by PyTorch, and {idle:.2f} GiB is reserved by PyTorch but unallocated. If reserved but unallocated"
        " memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation.\n"
    )


def traceback(*frames):
    """Each frame is a file, a function and a line of code."""
    lines = (
        f'  File "{file}", line 7, in {function}\n    {code}\n' for file, function, code in frames
    )
    return "Traceback (most recent call last):\n" + "".join(lines)
