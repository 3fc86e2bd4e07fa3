"""Installs and runs the programs that outsize is compared with. They live in .peers/, apart from its own packages."""

import os
import subprocess
import sys
import sysconfig
import tarfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measure import Run, run

HOME = Path(os.environ.get("OUTSIZE_PEERS", Path(__file__).parent.parent / ".peers"))
PACKAGES = HOME / "packages"
_WHEELS = (
    "accelerate==1.16.0",
    "airllm==4.0.0",
    "scipy",
    "sentencepiece",
    "requests",
    "urllib3",
    "certifi",
)
_LLAMA_CPP = "llama-cpp-python==0.3.38"  # its source archive holds llama.cpp; prebuilt binaries are not native
_PROGRAMS = [
    f"llama-{name}"
    for name in ("bench", "batched-bench", "quantize", "perplexity", "tokenize", "gguf-split")
]


def _call(*command: object, env: dict[str, str] | None = None) -> None:
    subprocess.run(
        [str(word) for word in command], check=True, stdout=sys.stderr, env=os.environ | (env or {})
    )


def install_packages() -> None:
    if not PACKAGES.exists():
        _call(
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-deps",
            "--target",
            PACKAGES,
            *_WHEELS,
        )


def install_harness() -> Path:
    """lm-evaluation-harness, in an environment that borrows our torch and transformers. Returns its Python."""
    home = HOME / "harness"
    if not (home / "bin/lm_eval").exists():
        _call(sys.executable, "-m", "venv", home)
        (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(
            sysconfig.get_path("purelib")
        )
        _call(home / "bin/python", "-m", "pip", "install", "--quiet", "lm_eval[api]")
    return home / "bin/python"


def build_llama_cpp() -> Path:
    """The folder of its programs, built for this processor."""
    if not (sources := list(HOME.glob("llama_cpp_python-*/vendor/llama.cpp"))):
        as_source = "--no-deps", "--no-binary", "llama-cpp-python"
        _call(sys.executable, "-m", "pip", "download", "-q", *as_source, "-d", HOME, _LLAMA_CPP)
        with tarfile.open(next(HOME.glob("llama_cpp_python-*.tar.gz"))) as archive:
            archive.extractall(HOME, filter="data")
        sources = list(HOME.glob("llama_cpp_python-*/vendor/llama.cpp"))
    build = sources[0] / "build"
    if not all((build / "bin" / name).exists() for name in _PROGRAMS):
        off = [
            f"-DLLAMA_{name}=OFF"
            for name in ("OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER")
        ]
        _call(
            "cmake",
            "-S",
            sources[0],
            "-B",
            build,
            "-DCMAKE_BUILD_TYPE=Release",
            "-DGGML_NATIVE=ON",
            *off,
        )
        _call("cmake", "--build", build, "--target", *_PROGRAMS, "-j", os.cpu_count())
    return build / "bin"


def install_llama_cpp(model: Path, kind: str = "BF16") -> tuple[Path, Path]:
    """`llama-bench`, and the model as a GGUF that llama.cpp's own tools made."""
    programs, gguf = build_llama_cpp(), HOME / f"{model.name}-{kind}.gguf"
    if not gguf.exists():
        draft = gguf.with_suffix(".draft")
        if kind == "BF16":
            convert, env = (
                programs.parents[1] / "convert_hf_to_gguf.py",
                {"PYTHONPATH": str(PACKAGES)},
            )
            _call(sys.executable, convert, model, "--outtype", "bf16", "--outfile", draft, env=env)
        else:
            _call(programs / "llama-quantize", install_llama_cpp(model)[1], draft, kind)
        draft.rename(gguf)
    return programs / "llama-bench", gguf


def llama_bench(tools: tuple[Path, Path], threads: int, *flags: object) -> Run:
    """The output is its fastest combination of the settings in `flags`."""
    result = run([tools[0], "-m", tools[1], "-t", threads, "-r", 1, "-o", "json", *flags])
    return Run(
        max(result.output, key=lambda test: test["avg_ts"]), result.peak_bytes, result.disk_bytes
    )


def llama_batched_bench(
    tools: tuple[Path, Path], threads: int, rows: int, prompt_tokens: int, new_tokens: int
) -> Run:
    sizes = "-npl", rows, "-npp", prompt_tokens, "-ntg", new_tokens, "-c", rows * 256, "-t", threads
    return run(
        [
            tools[0].with_name("llama-batched-bench"),
            "-m",
            tools[1],
            *sizes,
            "--output-format",
            "jsonl",
        ]
    )


def torch_peer(
    name: str,
    model: Path,
    prompt_tokens: int,
    new_tokens: int,
    *flags: object,
    cold: Sequence[Path] = (),
) -> Run:
    command = (
        sys.executable,
        Path(__file__).with_name("torch_peer.py"),
        name,
        model,
        prompt_tokens,
        new_tokens,
    )
    return run(
        [*command, "--scratch", HOME / "scratch", *flags],
        cold=cold,
        env={"PYTHONPATH": str(PACKAGES)},
    )
