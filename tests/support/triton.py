"""What the tests of the Triton kernels share."""

import contextlib
import os
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from outsize.backend.kernels.gpu import attention

ROOT = Path(__file__).parents[2]
ROUNDING = {torch.float32: 2e-5, torch.bfloat16: 2**-7, torch.float16: 2**-10}


def assert_rounds_to(got, exact, roundings=1):
    allowed = roundings * ROUNDING[got.dtype] * exact.abs().max()
    assert (got.cpu().double() - exact).abs().max() <= allowed


def environment_with_triton(**variables):
    """Return the environment of a process that finds Triton, or skip the test."""
    folder = ROOT / "build" / "triton"
    if not folder.exists() and not find_spec("triton"):
        pytest.skip("needs Triton, which `make test-slow` installs")
    paths = [os.environ.get("PYTHONPATH"), str(folder)]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))} | variables


@contextlib.contextmanager
def quick_interpreter():
    """Make Triton's interpreter many times faster, without changing what it computes.

    It patches the whole language again at every call of a function, and checks each integer
    operation for overflow. And there is no GPU to fill with programs that find no keys.
    """
    import triton.language as tl
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    with (
        mock.patch.object(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope()),
        mock.patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
        mock.patch.object(attention, "_PROGRAMS_TO_FILL_GPU", 16),
        mock.patch.object(attention, "_MAX_SPLITS", 4),
    ):
        yield
    scope.restore()
