"""Gathers all that `make gpu-check` needs on an offline Linux machine that has only torch.

That is outsize's wheel, the wheels that it and its tests need, the tests and the benchmarks.
"""

import argparse
import platform
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
BUNDLE = ROOT / "dist" / "gpu-bundle"

_MAX_BYTES = 60 * 2**20
_TEST_PACKAGES = ("gguf", "hypothesis", "pytest", "pytest-xdist")
_PACKAGES_THAT_NEED_TORCH = ("accelerate", "peft")  # They need nothing else that outsize lacks.
# These are large, and only download, or read rare tokenizers and text encodings.
_UNUSED_PACKAGES = ("hf_xet", "protobuf", "sentencepiece", "tiktoken", "chardet")
_PLATFORMS = ("manylinux2014", *(f"manylinux_2_{glibc}" for glibc in range(17, 32)))
_SOURCES = ("benchmarks", "tests", "Makefile", "pyproject.toml")


def _pip(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def _download_wheels(folder: Path, python_version: str) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    dependencies = [each for each in project["dependencies"] if not each.startswith("torch")]
    options = [
        f"--dest={folder}",
        f"--constraint={ROOT / 'constraints.txt'}",
        f"--python-version={python_version}",
        "--only-binary=:all:",
        *(f"--platform={name}_{platform.machine()}" for name in _PLATFORMS),
    ]
    _pip("download", *options, *dependencies, *_TEST_PACKAGES)
    _pip("download", *options, "--no-deps", *_PACKAGES_THAT_NEED_TORCH)
    for wheel in folder.glob("*.whl"):
        if wheel.name.partition("-")[0] in _UNUSED_PACKAGES:
            wheel.unlink()


def _copy_sources(bundle: Path) -> None:
    # The recordings of releases are large, and no part of the check reads them.
    ignored = shutil.ignore_patterns("__pycache__", "release")
    for name in _SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, bundle / name, ignore=ignored)
        else:
            shutil.copy(ROOT / name, bundle)


def main() -> None:
    """Write the bundle afresh, and exit with 1 if it is too large."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python-version", default="3.12", help="that of the other machine")
    parser.add_argument("--wheel", type=Path, help="a wheel of outsize, to save building one")
    arguments = parser.parse_args()

    shutil.rmtree(BUNDLE, ignore_errors=True)
    wheels = BUNDLE / "wheels"
    _download_wheels(wheels, arguments.python_version)
    _pip("wheel", "--no-deps", f"--wheel-dir={wheels}", arguments.wheel or ROOT)
    _copy_sources(BUNDLE)

    num_bytes = sum(path.stat().st_size for path in BUNDLE.rglob("*") if path.is_file())
    print(f"{BUNDLE} takes {num_bytes / 2**20:.1f} MiB. Copy it, and run `make gpu-check` in it.")
    if num_bytes >= _MAX_BYTES:
        raise SystemExit(f"That is not under {_MAX_BYTES >> 20} MiB.")


if __name__ == "__main__":
    main()
