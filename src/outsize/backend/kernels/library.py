"""Finds the builds of the native kernels that this processor can run, and declares their C API.

The constants and structures here mirror those in native/, where their fields are described.
"""

import ctypes
import platform
from ctypes import c_double, c_int64, c_void_p
from enum import IntEnum
from pathlib import Path

import torch  # This also loads the OpenMP runtime, which the kernels then share.

import outsize.backend.kernels
from outsize.utils.units import KiB, MiB

SHARED_BYTES = 8 * MiB  # The part of the workspace that all threads read.
THREAD_BYTES = 1 * MiB  # Each thread's own scratch.
FEW_TOKENS = 8  # Up to here, a matmul can read its weight from a file.
PANEL_BYTES = 512 * KiB  # A thread then takes at most so many bytes of the weight at a time,
MAX_PANEL_ROWS = 512  # and at most so many rows.
PANEL_ROW_MULTIPLE = 4
MAX_INPUTS_IN_FILE = 32768  # Four rows of a weight must fit a thread's scratch.
MAX_INPUTS = 65536  # A tile of tokens must fit the shared part of the workspace.
MAX_HEAD_DIM = 576
BLOCK_INPUTS = 32  # A quantized weight's inputs are a multiple of this.
MAX_SCATTERED_GROUPS = 512  # With act-order, a thread holds the scales of all the groups.
WHOLE_SIDE = 1 << 30  # A group that spans so many outputs or inputs has all of them.
MAX_CONV_WIDTH = 64  # These three keep a task of a recurrent layer within a thread's scratch.
MAX_STATE_KEY_DIM = 256
MAX_STATE_VALUE_DIM = 512

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
SCALE_DTYPE_CODES = DTYPE_CODES | {torch.float8_e4m3fn: 3, torch.float8_e8m0fnu: 4, torch.uint8: 4}
NO_TOKEN_LAYOUT = 0  # The workspace holds no tokens that the next matmul could reuse.

_X86_BUILDS = ("baseline", "avx2", "avx512", "avx512vnni", "avx512bf16")


class FormatCode(IntEnum):
    """How a weight from safetensors is stored. One from GGUF goes by its format's `type_id`."""

    FP8_ROWS = 43
    INT4_ROWS = 1000
    INT8_ROWS = 1001
    UINT8_ROWS = 1002
    MXFP4_ROWS = 1003
    NVFP4_ROWS = 1004
    GPTQ4_COLUMNS = 1005
    GPTQ8_COLUMNS = 1006
    AWQ_COLUMNS = 1007


class WorkspaceArgs(ctypes.Structure):
    """The kernels' working memory: `Workspace` in threads.h."""

    _fields_ = (
        ("memory", c_void_p),
        ("threads", c_int64),
        ("token_layout", c_int64),
        ("shared_bytes", c_int64),
        ("first_thread", c_int64),
    )


class WeightArgs(ctypes.Structure):
    """An unquantized weight: `Weight` in matmul.h."""

    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int64),
        ("outputs", c_int64),
        ("inputs", c_int64),
        ("output_stride", c_int64),
        ("input_stride", c_int64),
        ("file", c_int64),
        ("file_offset", c_int64),
    )


class GroupsArgs(ctypes.Structure):
    """Scales and zero points that lie apart from their weights: `Groups` in quantized.h."""

    _fields_ = (
        ("scales", c_void_p),
        ("scale_dtype", c_int64),
        ("scale_stride_bytes", c_int64),
        ("zeros", c_void_p),
        ("zero_stride_bytes", c_int64),
        ("zero_addend", c_int64),
        ("outputs", c_int64),
        ("inputs", c_int64),
        ("first_output", c_int64),
        ("first_input", c_int64),
        ("index", c_void_p),
        ("count", c_int64),
    )


class QuantizedWeightArgs(ctypes.Structure):
    """A quantized weight: `QuantizedWeight` in quantized.h."""

    _fields_ = (
        ("data", c_void_p),
        ("odd_rows", c_void_p),
        ("format", c_int64),
        ("outputs", c_int64),
        ("inputs", c_int64),
        ("stride_bytes", c_int64),
        ("head_rows", c_int64),
        ("file", c_int64),
        ("file_offset", c_int64),
        ("codebook", c_void_p),
        ("factor", c_void_p),
        ("factor_divides", c_int64),
        ("groups", GroupsArgs),
    )


class AttentionArgs(ctypes.Structure):
    """One call of paged attention: `Attention` in attention.h."""

    _fields_ = (
        ("queries", c_void_p),
        ("keys", c_void_p),
        ("values", c_void_p),
        ("out", c_void_p),
        ("log_sums", c_void_p),
        ("slopes", c_void_p),
        ("first_keys", c_void_p),
        ("last_keys", c_void_p),
        ("span_starts", c_void_p),
        ("pages", c_void_p),
        ("dtype", c_int64),
        ("spans", c_int64),
        ("pages_stride", c_int64),
        ("page_shift", c_int64),
        ("heads", c_int64),
        ("kv_heads", c_int64),
        ("key_dim", c_int64),
        ("value_dim", c_int64),
        ("query_head_stride", c_int64),
        ("query_stride", c_int64),
        ("key_head_stride", c_int64),
        ("key_stride", c_int64),
        ("value_head_stride", c_int64),
        ("value_stride", c_int64),
        ("scale", c_double),
        ("softcap", c_double),
    )


class RotationArgs(ctypes.Structure):
    """How RoPE pairs a head's values: `Rotation` in pointwise.cpp."""

    _fields_ = (
        ("pairs", c_int64),
        ("reads_neighbours", c_int64),
        ("writes_neighbours", c_int64),
        ("second_angle", c_int64),
        ("angle_stride", c_int64),
    )


class ConvolutionArgs(ctypes.Structure):
    """One call of the short convolution: `Convolution` in recurrent.cpp."""

    _fields_ = (
        ("segments", c_void_p),
        ("x", c_void_p),
        ("weight", c_void_p),
        ("bias", c_void_p),
        ("states", c_void_p),
        ("out", c_void_p),
        ("num_segments", c_int64),
        ("dtype", c_int64),
        ("channels", c_int64),
        ("width", c_int64),
        ("x_stride", c_int64),
        ("silu", c_int64),
    )


class LinearAttentionArgs(ctypes.Structure):
    """One call of linear attention: `LinearAttention` in recurrent.cpp."""

    _fields_ = (
        ("segments", c_void_p),
        ("queries", c_void_p),
        ("keys", c_void_p),
        ("values", c_void_p),
        ("log_decay", c_void_p),
        ("beta", c_void_p),
        ("states", c_void_p),
        ("out", c_void_p),
        ("num_segments", c_int64),
        ("dtype", c_int64),
        ("heads", c_int64),
        ("key_heads", c_int64),
        ("key_dim", c_int64),
        ("value_dim", c_int64),
        ("decay_dim", c_int64),
        ("query_stride", c_int64),
        ("key_stride", c_int64),
        ("value_stride", c_int64),
        ("is_delta_rule", c_int64),
        ("normalizes", c_int64),
        ("scale", c_double),
    )


class SelectiveScanArgs(ctypes.Structure):
    """One call of Mamba's scan: `SelectiveScan` in recurrent.cpp."""

    _fields_ = (
        ("segments", c_void_p),
        ("x", c_void_p),
        ("step", c_void_p),
        ("a", c_void_p),
        ("b", c_void_p),
        ("c", c_void_p),
        ("states", c_void_p),
        ("out", c_void_p),
        ("num_segments", c_int64),
        ("channels", c_int64),
        ("state_size", c_int64),
    )


_MATMUL_PARAMETERS: dict[str, type] = {
    "workspace": c_void_p,
    "weight": c_void_p,
    "x": c_void_p,
    "x_dtype": c_int64,
    "x_token_stride": c_int64,
    "x_input_stride": c_int64,
    "tokens": c_int64,
    "out": c_void_p,
    "out_dtype": c_int64,
    "out_stride": c_int64,
    "bias": c_void_p,
    "add": c_int64,
    "same_x": c_int64,
}
# The parameters of each exported function, in order. Their names are only for the reader.
_PARAMETERS: dict[str, dict[str, type]] = {
    "outsize_matmul": _MATMUL_PARAMETERS,
    "outsize_matmul_blocks": _MATMUL_PARAMETERS,
    "outsize_matmul_heads": {
        "workspace": c_void_p,
        "first_weight": c_void_p,
        "weight_head_stride": c_int64,
        "heads": c_int64,
        "x": c_void_p,
        "x_token_stride": c_int64,
        "x_head_stride": c_int64,
        "tokens": c_int64,
        "out": c_void_p,
        "out_token_stride": c_int64,
        "out_head_stride": c_int64,
    },
    "outsize_causal_conv": {"workspace": c_void_p, "args": c_void_p},
    "outsize_linear_attention": {"workspace": c_void_p, "args": c_void_p},
    "outsize_selective_scan": {"workspace": c_void_p, "args": c_void_p},
    "outsize_attention": {"workspace": c_void_p, "attention": c_void_p},
    "outsize_rms_norm": {
        "workspace": c_void_p,
        "dtype": c_int64,
        "x": c_void_p,
        "x_stride": c_int64,
        "weight": c_void_p,
        "gate": c_void_p,
        "out": c_void_p,
        "rows": c_int64,
        "width": c_int64,
        "epsilon": c_double,
        "shift": c_double,
    },
    "outsize_rotate": {
        "workspace": c_void_p,
        "dtype": c_int64,
        "rotation": c_void_p,
        "x": c_void_p,
        "head_stride": c_int64,
        "token_stride": c_int64,
        "cos": c_void_p,
        "sin": c_void_p,
        "out": c_void_p,
        "heads": c_int64,
        "tokens": c_int64,
        "dim": c_int64,
    },
    "outsize_route": {
        "workspace": c_void_p,
        "router": c_void_p,
        "logits": c_void_p,
        "dtype": c_int64,
        "tokens": c_int64,
        "choices": c_void_p,
        "weights": c_void_p,
        "weights_dtype": c_int64,
    },
    "outsize_experts": {
        "workspace": c_void_p,
        "layer": c_void_p,
        "x": c_void_p,
        "choices": c_void_p,
        "weights": c_void_p,
        "weights_dtype": c_int64,
        "tokens": c_int64,
        "top_k": c_int64,
        "is_ready": c_void_p,
        "scratch": c_void_p,
        "scratch_rows": c_int64,
        "outputs": c_void_p,
        "out": c_void_p,
    },
    "outsize_silu_gate": {
        "workspace": c_void_p,
        "dtype": c_int64,
        "gate": c_void_p,
        "up": c_void_p,
        "rows": c_int64,
        "width": c_int64,
    },
    "outsize_write_slots": {
        "rows": c_void_p,
        "head_stride": c_int64,
        "token_stride": c_int64,
        "pool": c_void_p,
        "pool_head_stride": c_int64,
        "slot_stride": c_int64,
        "slots": c_void_p,
        "heads": c_int64,
        "tokens": c_int64,
        "row_bytes": c_int64,
    },
    "outsize_evict": {"data": c_void_p, "bytes": c_int64},
    "outsize_x86_level": {},
}


def open_library(path: Path) -> ctypes.CDLL:
    """Load one build of the kernels, and declare the types of its functions."""
    library = ctypes.CDLL(str(path))
    for name, parameters in _PARAMETERS.items():
        function = getattr(library, name)
        function.argtypes = list(parameters.values())
        function.restype = c_int64
    return library


def usable_builds() -> dict[str, Path]:
    """Return the installed builds that this processor can run, by instruction set, best last."""
    installed = {
        path.stem.removeprefix("kernels_"): path
        for folder in outsize.backend.kernels.__path__
        for path in Path(folder).glob("kernels_*.so")
    }
    try:
        x86_level = open_library(installed["baseline"]).outsize_x86_level()
    except (KeyError, OSError):
        return {}
    if platform.machine().lower() in ("aarch64", "arm64"):
        return {"neon": installed["baseline"]}
    supported = _X86_BUILDS[: x86_level + 1]
    return {name: installed[name] for name in supported if name in installed}
