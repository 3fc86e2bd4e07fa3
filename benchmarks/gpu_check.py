"""Checks outsize on this machine's GPU, offline, and writes one report to attach to a bug.

It installs the wheels of `make gpu-bundle` beside this Python's own torch, and changes nothing in
that Python. Each part is stopped before eight minutes, and a failure does not end the check.
Without a GPU, the parts that need one are skipped.
"""

import argparse
import os
import platform
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).parent.parent
_PACKAGES = _ROOT / "build" / "gpu-check"
_PART_SECONDS = 470
_MAX_OUTPUT_CHARACTERS = 40_000
_DESCRIBE_TORCH = (
    "import importlib.util, torch;"
    "print('torch', torch.__version__, 'Triton:', bool(importlib.util.find_spec('triton')));"
    "print('GPU:', torch.cuda.is_available())"
)


class _Part(NamedTuple):
    arguments: Sequence[str]
    """What to run with `python -m`."""
    needs_gpu: bool = True


def _tests(markers: str, *paths: str) -> list[str]:
    # Files are named, since others import packages that the bundle lacks.
    return ["pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", markers, *paths]


_KERNELS = "tests/backend/kernels/gpu"
_GENERATION = (
    "tests/backend/device",
    "tests/model/test_captured_steps.py",
    "tests/model/test_gpu_experts.py",
)
_ON_CPU = "not (gpu or slow or interpreted)"
_PARTS = {
    "doctor": _Part(["outsize", "doctor"], needs_gpu=False),
    "simulated": _Part(_tests(_ON_CPU, _KERNELS, *_GENERATION), needs_gpu=False),
    "launches": _Part(["benchmarks.launches"], needs_gpu=False),
    "products": _Part(_tests("gpu", f"{_KERNELS}/test_matmul.py")),
    "kernels": _Part(_tests("gpu", _KERNELS, f"--ignore={_KERNELS}/test_matmul.py")),
    "generation": _Part(_tests("gpu", *_GENERATION)),
    "training": _Part(_tests("gpu", "tests/train/test_gpu.py")),
    **{
        name: _Part(["benchmarks.gpu", "--only", name])
        for name in ("q4_k_m", "mixture", "resident", "ram", "disk", "train")
    },
}


class _Result(NamedTuple):
    verdict: str
    seconds: float = 0
    output: str = ""


def _run(command: Sequence[object]) -> _Result:
    """Run a command with the bundle's packages. If it takes too long, end it and its children."""
    paths = filter(None, [str(_PACKAGES), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        child = subprocess.Popen(
            list(map(str, command)),
            cwd=_ROOT,
            env=environment | {"PYTHONUNBUFFERED": "1"},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            verdict = "FAILED" if child.wait(_PART_SECONDS) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "FAILED, out of time"
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()
        output.seek(0)
        text = output.read()
    if len(text) > _MAX_OUTPUT_CHARACTERS:
        half = _MAX_OUTPUT_CHARACTERS // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
    return _Result(verdict, time.monotonic() - start, text)


def _install() -> _Result:
    folders = (_ROOT / "wheels", _ROOT / "dist" / "gpu-bundle" / "wheels")
    wheels = next(filter(None, (sorted(folder.glob("*.whl")) for folder in folders)), None)
    if wheels is None:
        raise SystemExit("There is no bundle. Run `make gpu-bundle` on a machine that is online.")
    shutil.rmtree(_PACKAGES, ignore_errors=True)
    options = ["--quiet", "--no-index", "--no-deps", "--no-compile", f"--target={_PACKAGES}"]
    result = _run([sys.executable, "-m", "pip", "install", *options, *wheels])
    if "not a supported wheel" in result.output:
        version = sysconfig.get_python_version()
        advice = f'Make the bundle with `make gpu-bundle ARGS="--python-version {version}"`.'
        return result._replace(output=result.output + advice)
    return result


def _describe_machine() -> _Result:
    """Describe the driver, torch, and what Triton needs to compile."""
    has_headers = (Path(sysconfig.get_paths()["include"]) / "Python.h").exists()
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    lines = [
        f"{platform.platform()}, Python {platform.python_version()}",
        f"C compiler: {compiler}. Python's headers: {has_headers}.",
        _run(["nvidia-smi"]).output if shutil.which("nvidia-smi") else "There is no nvidia-smi.",
    ]
    result = _run([sys.executable, "-c", _DESCRIBE_TORCH])
    return result._replace(output="\n".join([*lines, result.output]))


def _write_report(path: Path, results: dict[str, _Result]) -> None:
    summary = [f"{name}: {each.verdict}, {each.seconds:.0f} s" for name, each in results.items()]
    details = [f"==== {name}\n{each.output}" for name, each in results.items() if each.output]
    text = "\n".join(["outsize's GPU check", *summary, "", *details])
    path.write_text(text.replace(f"{Path.home()}/", "~/"))


def main() -> None:
    """Run the parts that the command line asks for, and exit with 1 if any of them fails."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"))
    arguments = parser.parse_args()
    results: dict[str, _Result] = {}

    def add(name: str, result: _Result) -> None:
        results[name] = result
        print(f"{name}: {result.verdict}", flush=True)
        _write_report(arguments.report, results)  # The machine may not survive the next part.

    add("install", _install())
    add("machine", _describe_machine())
    has_gpu = "GPU: True" in results["machine"].output
    for name in arguments.only if results["install"].verdict == "passed" else ():
        part = _PARTS[name]
        if part.needs_gpu and not has_gpu:
            add(name, _Result("skipped, no GPU"))
        else:
            add(name, _run([sys.executable, "-m", *part.arguments]))
    print(f"The report is in {arguments.report}.")
    sys.exit(any(result.verdict.startswith("FAILED") for result in results.values()))


if __name__ == "__main__":
    main()
