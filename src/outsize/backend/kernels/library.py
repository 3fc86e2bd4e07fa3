"""Finds the best build of the native kernels for this processor, and declares its C interface."""

import ctypes
import platform
from ctypes import c_double, c_int64, c_void_p
from pathlib import Path

import torch  # loads the OpenMP runtime that the kernels then share

import outsize.backend.kernels
from outsize.utils.units import MiB

SHARED_BYTES = 8 * MiB
THREAD_BYTES = 1 * MiB
FEW_TOKENS = 8
MAX_INPUTS = 32768  # four rows of a weight must fit a thread's scratch
MAX_HEAD_DIM = 576
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
FORMATS = "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "MXFP4", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"
PANEL_BYTES, PANEL_ROWS = MiB // 2, 512  # the most that a thread takes at a time

_X86_BUILDS = ("baseline", "avx2", "avx512", "avx512vnni", "avx512bf16")


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class WorkspaceArgs(ctypes.Structure):
    _fields_ = _fields(c_void_p, "memory") + _fields(c_int64, "threads packed")


class WeightArgs(ctypes.Structure):
    _fields_ = _fields(c_void_p, "data") + _fields(
        c_int64, "dtype outputs inputs output_stride input_stride file file_offset"
    )


class BlocksArgs(ctypes.Structure):
    _fields_ = _fields(c_void_p, "data odd_rows") + _fields(
        c_int64, "format outputs inputs stride_bytes head_rows file file_offset"
    )


class AttentionArgs(ctypes.Structure):
    _fields_ = (
        _fields(
            c_void_p,
            "queries keys values out log_sums slopes first_keys last_keys span_starts pages",
        )
        + _fields(c_int64, "dtype spans pages_stride page_shift heads kv_heads key_dim value_dim")
        + _fields(
            c_int64,
            "query_head_stride query_stride key_head_stride key_stride value_head_stride value_stride",
        )
        + _fields(c_double, "scale softcap")
    )


def open_library(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    kinds = {"p": c_void_p, "i": c_int64, "d": c_double}
    signatures = {
        "matmul": "pppiiiipiipii",
        "matmul_blocks": "pppiiiipiipii",
        "attention": "pp",
        "rms_norm": "pipppiid",
        "rotate": "pippppiii",
        "silu_gate": "pippii",
        "evict": "pi",
        "x86_level": "",
    }
    for name, signature in signatures.items():
        function = getattr(library, f"outsize_{name}")
        function.argtypes, function.restype = [kinds[letter] for letter in signature], c_int64
    return library


def usable_builds() -> dict[str, Path]:
    """The installed builds that this processor can run, by instruction set, with the best last."""
    found = {
        path.stem.removeprefix("kernels_"): path
        for folder in outsize.backend.kernels.__path__
        for path in Path(folder).glob("kernels_*.so")
    }
    try:
        level = open_library(found["baseline"]).outsize_x86_level()
    except (KeyError, OSError):
        return {}
    if platform.machine().lower() in ("aarch64", "arm64"):
        return {"neon": found["baseline"]}
    return {name: found[name] for name in _X86_BUILDS[: level + 1] if name in found}
