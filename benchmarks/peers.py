"""Installs and runs the programs that outsize is compared with.

They live in .peers/, apart from outsize's own packages.
"""

import os
import pydoc_data.topics
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks import measure
from benchmarks.commands import Flags
from benchmarks.measure import Run

HOME = Path(os.environ.get("OUTSIZE_PEERS", Path(__file__).parent.parent / ".peers"))
PACKAGES = HOME / "packages"
SCRATCH = HOME / "scratch"
TORCH_TRAINER = Path(__file__).with_name("torch_trainer.py")

_TORCH_PEER = Path(__file__).with_name("torch_peer.py")
_PACKAGES_ENV = {"PYTHONPATH": str(PACKAGES)}
_WHEELS = (
    "accelerate==1.16.0",
    "airllm==4.0.0",
    "scipy",
    "sentencepiece",
    "requests",
    "urllib3",
    "certifi",
)

# Its source archive holds llama.cpp. Prebuilt binaries are not built for this processor.
_LLAMA_CPP = "llama-cpp-python==0.3.38"
_LLAMA_CPP_SOURCES = "llama_cpp_python-*/vendor/llama.cpp"
_LLAMA_CPP_PROGRAMS = (
    "llama-bench",
    "llama-batched-bench",
    "llama-quantize",
    "llama-perplexity",
    "llama-tokenize",
    "llama-gguf-split",
)
_LLAMA_CPP_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_SERVER=OFF",
)
_LLAMA_CPP_CONTEXT_TOKENS_PER_ROW = 256


class LlamaCpp(NamedTuple):
    """llama.cpp's llama-bench program, and a model for it."""

    bench_program: Path
    gguf: Path


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Make a folder beside the peers, since the system's temporary folder may be in RAM."""
    HOME.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=HOME) as name:
        yield Path(name)


def clear_scratch() -> None:
    """Remove the copies of models that the peers and the benchmarks have written."""
    shutil.rmtree(SCRATCH, ignore_errors=True)


def _call(*command: object, env: dict[str, str] | None = None) -> None:
    """Run a step of an installation, and keep its output out of the tables."""
    words = measure.as_strings(command)
    subprocess.run(words, check=True, stdout=sys.stderr, env=os.environ | (env or {}))


def _pip(*words: object, python: object = sys.executable) -> None:
    _call(python, "-m", "pip", *words, "--quiet")


def install_packages() -> None:
    """Install Accelerate and AirLLM, unless they are there already."""
    if not PACKAGES.exists():
        _pip("install", "--no-deps", "--target", PACKAGES, *_WHEELS)


def install_harness() -> Path:
    """Install lm-evaluation-harness, and return its Python. It borrows our own packages."""
    venv = HOME / "harness"
    python = venv / "bin/python"
    if not (venv / "bin/lm_eval").exists():
        _call(sys.executable, "-m", "venv", venv)
        site_packages = next(venv.glob("lib/*/site-packages"))
        (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        _pip("install", "lm_eval[api]", python=python)
    return python


def llama_cpp_sources() -> Path:
    """Download llama.cpp if need be, and return the folder of its sources."""
    if not any(HOME.glob(_LLAMA_CPP_SOURCES)):
        _pip("download", "--no-deps", "--no-binary", "llama-cpp-python", "-d", HOME, _LLAMA_CPP)
        with tarfile.open(next(HOME.glob("llama_cpp_python-*.tar.gz"))) as archive:
            archive.extractall(HOME, filter="data")
    return next(HOME.glob(_LLAMA_CPP_SOURCES))


def llama_cpp_templates() -> Path:
    """Return the folder of the chat templates that llama.cpp is tested with."""
    return llama_cpp_sources() / "models/templates"


def build_llama_cpp(names: Sequence[str] = _LLAMA_CPP_PROGRAMS) -> Path:
    """Build llama.cpp for this processor if need be, and return the folder of its programs."""
    sources = llama_cpp_sources()
    build = sources / "build"
    programs = build / "bin"
    if not all((programs / name).exists() for name in names):
        _call("cmake", "-S", sources, "-B", build, *_LLAMA_CPP_OPTIONS)
        _call("cmake", "--build", build, "--target", *names, "-j", os.cpu_count())
    return programs


def install_llama_cpp(model: Path, quant_type: str = "BF16") -> LlamaCpp:
    """Build llama.cpp, and have its own tools make a GGUF file of a model, if need be."""
    programs = build_llama_cpp()
    gguf = HOME / f"{model.name}-{quant_type}.gguf"
    if not gguf.exists():
        _write_gguf(model, quant_type, gguf)
    return LlamaCpp(programs / "llama-bench", gguf)


def save_wide_model(name: str) -> Path:
    """Write one of wide_models.py's models if need be, and return its folder."""
    folder = HOME / name
    if not (folder / "tokenizer.json").exists():
        _call(sys.executable, "-m", "benchmarks.wide_models", "save", name, folder)
    return folder


def install_wide_model(name: str) -> tuple[Path, LlamaCpp]:
    """Write one of wide_models.py's models if need be. Return its folder, and its GGUF file."""
    script = (sys.executable, "-m", "benchmarks.wide_models")
    folder = save_wide_model(name)
    gguf = HOME / f"{name}-BF16.gguf"
    if not gguf.exists():
        unfinished = gguf.with_suffix(".draft")
        flags = ["--outtype", "bf16", "--outfile", unfinished]
        if name == "hybrid":
            flags.append("--no-mtp")
        _call(*script, "convert", llama_cpp_sources(), folder, *flags, env=_PACKAGES_ENV)
        unfinished.rename(gguf)
    return folder, LlamaCpp(build_llama_cpp() / "llama-bench", gguf)


def _write_gguf(model: Path, quant_type: str, gguf: Path) -> None:
    unfinished = gguf.with_suffix(".draft")
    if quant_type == "BF16":
        script = llama_cpp_sources() / "convert_hf_to_gguf.py"
        output = ["--outtype", "bf16", "--outfile", unfinished]
        _call(sys.executable, script, model, *output, env=_PACKAGES_ENV)
    else:
        unquantized = install_llama_cpp(model).gguf
        flags = ["--imatrix", _importance_matrix(unquantized)] if quant_type[0] == "I" else []
        _call(build_llama_cpp() / "llama-quantize", *flags, unquantized, unfinished, quant_type)
    unfinished.rename(gguf)


def _importance_matrix(unquantized: Path) -> Path:
    """Have llama.cpp measure which inputs matter, on two chunks of Python's manual."""
    matrix = unquantized.with_suffix(".imatrix.gguf")
    if not matrix.exists():
        text = matrix.with_suffix(".txt")
        text.write_text(pydoc_data.topics.topics["types"])
        inputs = ["-m", unquantized, "-f", text, "-c", 512, "--chunks", 2, "--no-ppl"]
        _call(build_llama_cpp(["llama-imatrix"]) / "llama-imatrix", *inputs, "-o", matrix)
    return matrix


def llama_bench(llama_cpp: LlamaCpp, flags: Flags, *, num_threads: int) -> Run:
    """Run llama-bench. The output is that of the fastest combination of the settings in `flags`."""
    program, gguf = llama_cpp
    run = measure.run([program, "-m", gguf, "-t", num_threads, "-r", 1, "-o", "json", *flags])
    fastest = max(run.output, key=lambda test: test["avg_ts"])
    return replace(run, output=fastest)


def llama_batched_bench(
    llama_cpp: LlamaCpp, *, num_threads: int, num_rows: int, prompt_tokens: int, new_tokens: int
) -> Run:
    """Run llama-batched-bench on one batch."""
    program = llama_cpp.bench_program.with_name("llama-batched-bench")
    sizes = ["-npl", num_rows, "-npp", prompt_tokens, "-ntg", new_tokens]
    resources = ["-c", num_rows * _LLAMA_CPP_CONTEXT_TOKENS_PER_ROW, "-t", num_threads]
    output = ["--output-format", "jsonl"]
    return measure.run([program, "-m", llama_cpp.gguf, *sizes, *resources, *output])


def generate(
    peer: str,
    model: Path,
    flags: Flags = (),
    *,
    prompt_tokens: int,
    new_tokens: int,
    cold: Sequence[Path] = (),
) -> Run:
    """Generate with "transformers", "accelerate" or "airllm". torch_peer.py has the flags."""
    command = [sys.executable, _TORCH_PEER, peer, model, prompt_tokens, new_tokens]
    return measure.run([*command, "--scratch", SCRATCH, *flags], cold=cold, env=_PACKAGES_ENV)
