"""Multiplies by a weight in VRAM without expanding it, except for a long prompt."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from outsize.backend.kernels.gpu.launcher import Launcher, padded_size
from outsize.backend.kernels.gpu.weights import GROUP_INPUTS, GpuWeight, WeightFormat
from outsize.backend.kernels.native_experts import Activation
from outsize.backend.kernels.portable import PortableKernels
from outsize.utils.integers import ceil_div

FEW_ROWS = 4
"""Up to so many rows each decode the weight for themselves, and use no tensor cores."""

_WARP_THREADS = 32
_MATVEC_THREADS = 128
_MATVEC_OUTPUTS = 4  # A thread takes one group of each, and loads that group's inputs once.
_MATVEC_COLUMN_OUTPUTS = 16  # Where outputs are neighbours, fewer would waste most of each read.
_MIN_TILE_ROWS = 16
_HEAD_TILE_VALUES = 4096
_MAX_HEAD_TOKENS = 8
_EXPANDED_VALUES = 1 << 24
_TRIAL_ROWS = 40

# From so many rows on, expanding a piece of the weight for cuBLAS costs little beside the product.
_MIN_ROWS_TO_EXPAND = 256
_MIN_ROWS_TO_EXPAND_WITHOUT_TENSOR_CORES = 65


@dataclass(frozen=True)
class ActivationConstants:
    """An `Activation`, as the programs take it."""

    nonlinearity: str = "SWISH"
    alpha: float = 1.0
    limit: float | None = None
    up_shift: float = 0.0

    @classmethod
    def of(cls, activation: Activation) -> "ActivationConstants":
        """Convert an `Activation`."""
        limit = None if math.isinf(activation.limit) else float(activation.limit)
        return cls(activation.nonlinearity.name, activation.alpha, limit, activation.up_shift)


@dataclass(frozen=True)
class Projection:
    """What one launch multiplies by: `up`, or `activation(gate) * up`, or `activation(up)`."""

    up: WeightFormat
    gate: WeightFormat | None = None
    activation: ActivationConstants | None = None
    bias_stride: int = 1
    bias_expert_stride: int = 0
    addresses_per_expert: int = 0
    up_column: int = 0
    """Which of an expert's addresses is that of `up`."""
    gate_column: int = 0


class Operands(NamedTuple):
    """The tensors of a `Projection`. Those of experts have addresses in place of the first two."""

    up_data: torch.Tensor | None = None
    gate_data: torch.Tensor | None = None
    up_codebook: torch.Tensor | None = None
    gate_codebook: torch.Tensor | None = None
    up_bias: torch.Tensor | None = None
    gate_bias: torch.Tensor | None = None


def matvec_tile(weight: WeightFormat) -> dict[str, Any]:
    """Return the tile of the program `matvec`."""
    groups = min(_MATVEC_THREADS, padded_size(weight.num_inputs // GROUP_INPUTS))
    outputs = _MATVEC_OUTPUTS
    if weight.has_inputs_first:
        outputs = _MATVEC_COLUMN_OUTPUTS
        groups = min(groups, _MATVEC_THREADS * _MATVEC_OUTPUTS // outputs)
    elif groups < _WARP_THREADS:
        outputs *= _WARP_THREADS // groups
    num_warps = max(1, outputs * groups // (_MATVEC_OUTPUTS * _WARP_THREADS))
    return {"TILE_OUTPUTS": outputs, "TILE_GROUPS": groups, "num_warps": num_warps, "num_stages": 1}


def aligned_rows(x: torch.Tensor) -> torch.Tensor:
    """Return `x`, or a copy of it if the programs could not load its rows in words of 8 bytes."""
    is_aligned = not (x.data_ptr() % 8 or x.stride(0) * x.itemsize % 8)
    return x if is_aligned and x.stride(1) == 1 else x.clone(memory_format=torch.contiguous_format)


def matmul_tile(launcher: Launcher, num_rows: int, dtype: torch.dtype) -> dict[str, Any]:
    """Return the tile of the program `matmul`, where each weight meets about `num_rows` rows."""
    uses_tensor_cores = launcher.has_tensor_cores and dtype is not torch.float32
    is_tall = uses_tensor_cores and num_rows > _MIN_TILE_ROWS
    return {
        "TILE_ROWS": 64 if is_tall else _MIN_TILE_ROWS,
        "TILE_OUTPUTS": 32,
        "TILE_GROUPS": 4 if uses_tensor_cores else 1,
        "num_stages": 1,  # Pipelining every load of a block's fields would fill shared memory.
    }


class TritonMatmul:
    """The products and lookups of `GpuWeight`s. Each method tells whether Triton did the work."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._reference = PortableKernels()

    def multiply(
        self,
        x: torch.Tensor,
        weight: GpuWeight,
        out: torch.Tensor,
        bias: torch.Tensor | None,
        add: bool,
    ) -> bool:
        """Multiply as `Kernels.matmul` says."""
        if self._should_expand(len(x)):
            return self._multiply_expanded(x, weight, out, bias, add)
        operands = Operands(weight.data, up_codebook=weight.codebook, up_bias=bias)
        projection = Projection(weight.format)
        x = aligned_rows(x)

        def trial() -> list[tuple[torch.Tensor, torch.Tensor]]:
            rows = x[:_TRIAL_ROWS]
            actual, expected = out.new_zeros((2, len(rows), out.shape[1]))
            self._project(rows, projection, operands, actual, add)
            self._reference.matmul(rows, weight.source, expected, bias, add)
            return [(actual, expected)]

        return self._launcher.try_launch(
            f"matmul {weight.format.name}",
            (
                projection,
                weight.num_outputs,
                _row_class(len(x)),
                x.dtype,
                out.dtype,
                bias is None,
                add,
            ),
            lambda: self._project(x, projection, operands, out, add),
            trial,
        )

    def multiply_gated(
        self, x: torch.Tensor, gate: GpuWeight, up: GpuWeight
    ) -> torch.Tensor | None:
        """Return `silu(x @ gate.T) * (x @ up.T)`, or None unless one launch suits these rows."""
        if not 0 < len(x) <= FEW_ROWS:
            return None
        x = aligned_rows(x)
        out = x.new_empty((len(x), up.num_outputs))
        operands = Operands(up.data, gate.data, up.codebook, gate.codebook)
        projection = Projection(up.format, gate.format, ActivationConstants())

        def launch() -> None:
            self._project(x, projection, operands, out, add=False)

        def trial() -> list[tuple[torch.Tensor, torch.Tensor]]:
            gates, ups = out.new_empty((2, *out.shape))
            self._reference.matmul(x, gate.source, gates, None, False)
            self._reference.matmul(x, up.source, ups, None, False)
            launch()
            return [(out, torch.nn.functional.silu(gates) * ups)]

        kernel = f"gated matmul {up.format.name}"
        has_run = self._launcher.try_launch(kernel, (projection, x.dtype), launch, trial)
        return out if has_run else None

    def multiply_heads(self, x: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> bool:
        """Multiply as `Kernels.matmul_heads` says, if there are few tokens."""
        num_heads, num_outputs, num_inputs = weights.shape
        tile_outputs = max(1, _HEAD_TILE_VALUES // padded_size(num_inputs))

        def launch() -> None:
            self._launcher.launch(
                "pointwise.matvec_heads",
                (len(x), num_heads, ceil_div(num_outputs, tile_outputs)),
                x,
                weights,
                out,
                x.stride()[:2],
                weights.stride(),
                out.stride()[:2],
                INPUTS=num_inputs,
                OUTPUTS=num_outputs,
                TILE_INPUTS=padded_size(num_inputs),
                TILE_OUTPUTS=tile_outputs,
            )

        def trial() -> list[tuple[torch.Tensor, torch.Tensor]]:
            launch()
            expected = out.new_empty(out.shape)
            self._reference.matmul_heads(x, weights, expected)
            return [(out, expected)]

        variant = (weights.shape, weights.stride(), x.dtype)
        is_few = len(x) <= _MAX_HEAD_TOKENS
        return is_few and self._launcher.try_launch("latent matmul", variant, launch, trial)

    def expand(
        self, weight: GpuWeight, out: torch.Tensor, ids: torch.Tensor | None, first_row: int = 0
    ) -> bool:
        """Decode the rows `ids`, or else those from `first_row` on, into a contiguous `out`."""

        def launch() -> None:
            tile = matvec_tile(weight.format)
            num_groups = weight.format.num_inputs // GROUP_INPUTS
            self._launcher.launch(
                "weights.expand",
                (
                    ceil_div(len(out), tile["TILE_OUTPUTS"]),
                    ceil_div(num_groups, tile["TILE_GROUPS"]),
                ),
                weight.data,
                weight.codebook,
                ids,
                out,
                first_row,
                len(out),
                WEIGHT=weight.format,
                **tile,
            )

        def trial() -> list[tuple[torch.Tensor, torch.Tensor]]:
            launch()
            if ids is None:
                sample = out[:_TRIAL_ROWS]
                return [(sample, weight.source[first_row : first_row + len(sample)])]
            row = int(ids[0])
            return [(out[:1], weight.source[row : row + 1])]

        variant = (weight.format, out.dtype, ids is None)
        return self._launcher.try_launch(f"expand {weight.format.name}", variant, launch, trial)

    def _should_expand(self, num_rows: int) -> bool:
        if self._launcher.has_tensor_cores:
            return num_rows >= _MIN_ROWS_TO_EXPAND
        return num_rows >= _MIN_ROWS_TO_EXPAND_WITHOUT_TENSOR_CORES

    def _multiply_expanded(
        self,
        x: torch.Tensor,
        weight: GpuWeight,
        out: torch.Tensor,
        bias: torch.Tensor | None,
        add: bool,
    ) -> bool:
        """Expand some of the weight's rows at a time, and leave their product to cuBLAS."""
        num_inputs = x.shape[1]
        piece_rows = min(weight.num_outputs, max(1, _EXPANDED_VALUES // num_inputs))
        buffer = x.new_empty((piece_rows, num_inputs))
        for start in range(0, weight.num_outputs, piece_rows):
            outputs = slice(start, start + piece_rows)
            piece = buffer[: weight.num_outputs - start]
            if not self.expand(weight, piece, None, start):
                if not start:
                    return False
                piece = weight.source[outputs]
            piece_bias = None if bias is None else bias[outputs]
            self._reference.matmul(x, piece, out[:, outputs], piece_bias, add)
        return True

    def _project(
        self,
        x: torch.Tensor,
        projection: Projection,
        operands: Operands,
        out: torch.Tensor,
        add: bool,
    ) -> None:
        num_rows, num_outputs = out.shape
        grid: tuple[int, ...]
        if num_rows <= FEW_ROWS:
            program = "matmul.matvec"
            no_experts = [None] * 2
            tile = matvec_tile(projection.up)
            grid = (num_rows * ceil_div(num_outputs, tile["TILE_OUTPUTS"]),)
        else:
            program = "matmul.matmul"
            no_experts = [None] * 3
            tile = matmul_tile(self._launcher, num_rows, x.dtype)
            grid = (
                ceil_div(num_outputs, tile["TILE_OUTPUTS"]),
                ceil_div(num_rows, tile["TILE_ROWS"]),
            )
        self._launcher.launch(
            program,
            grid,
            x,
            *operands,
            out,
            *no_experts,
            x.stride(0),
            out.stride(0),
            num_rows,
            num_outputs,
            PROJECTION=projection,
            CHOICES_PER_ROW=1,
            ADD=add,
            IS_RAGGED=num_outputs % tile["TILE_OUTPUTS"] > 0,
            **tile,
        )


def _row_class(num_rows: int) -> int:
    """Return a number that is the same for products that take the same program and tile."""
    return (num_rows > FEW_ROWS) + (num_rows > _MIN_TILE_ROWS)
