"""Runs the Triton kernels' tests in its interpreter, and compiles them for each kind of card."""

import json
import re
import subprocess
import sys

import pytest

from outsize.backend.kernels.gpu import programs
from tests.support.triton import ROOT, environment_with_triton

pytestmark = pytest.mark.slow

SHARED_KIB = {75: 64, 86: 99, 89: 99, 90: 227, 120: 99}
"""The most that one program may have, by compute capability."""
MAX_STACK_BYTES = 512


def run_python(*arguments, **variables):
    result = subprocess.run(
        [sys.executable, "-m", *arguments],
        env=environment_with_triton(**variables),
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def test_every_kernel_is_right_in_the_interpreter():
    folders = ["tests/backend", "tests/inference", "tests/memory", "tests/model"]
    assert " passed" in run_python("pytest", "-m", "interpreted", *folders, TRITON_INTERPRET="1")


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_every_program_compiles_and_fits(capability):
    output = run_python("tests.support.triton_compile", str(capability), TRITON_INTERPRET="0")
    compiled = [json.loads(line) for line in output.splitlines()]
    assert {each["program"] for each in compiled} == all_programs()
    assert not [each for each in compiled if each["shared_bytes"] > 1024 * SHARED_KIB[capability]]
    assert not [each for each in compiled if each["stack_bytes"] > MAX_STACK_BYTES]


def all_programs():
    """Return every name by which the source launches a program."""
    folder = ROOT.joinpath("src", *programs.__name__.split("."))
    modules = "|".join(path.stem for path in folder.glob("*.py"))
    sources = "".join(path.read_text() for path in folder.parent.glob("*.py"))
    return set(re.findall(rf'"((?:{modules})\.\w+)"', sources))
