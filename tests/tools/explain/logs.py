"""Logs for the tests of `explain`."""

import io
from pathlib import Path

from outsize.planner.catalog.machines import find_machine
from outsize.planner.catalog.models import find_model
from outsize.tools.explain.diagnosis import diagnose

SAMPLES = Path(__file__).parents[3] / "docs" / "logs"


def explained(log, model=None, hardware=None):
    """Diagnose a log, given as text or bytes, as with --model and --hardware."""
    data = log if isinstance(log, bytes) else log.encode()
    dimensions = find_model(model).dimensions() if model else None
    machine = find_machine(hardware) if hardware else None
    return diagnose(io.BytesIO(data), model, dimensions, machine)


def likeliest(log, model=None, hardware=None):
    """Return the first finding of a log's diagnosis."""
    return explained(log, model, hardware).causes[0]


def cuda_oom(asked, total=80.0, free=0.05, allocated=79.0, idle=0.1, processes=""):
    """Return PyTorch's message as it has been since 2.1. All sizes but `asked` are in GiB."""
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {asked}. "
        f"GPU 0 has a total capacity of {total:.2f} GiB of which {free:.2f} GiB is free. "
        f"{processes}Of the allocated memory {allocated:.2f} GiB is allocated by PyTorch, "
        f"and {idle:.2f} GiB is reserved by PyTorch but unallocated. "
        "If reserved but unallocated memory is large try setting "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation.\n"
    )


def traceback(*frames):
    """Return a traceback through frames, each of which is a file, a function and a line of code."""
    text = "Traceback (most recent call last):\n"
    for file, function, code in frames:
        text += f'  File "{file}", line 7, in {function}\n    {code}\n'
    return text
