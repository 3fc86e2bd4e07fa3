"""The native CPU kernels, on tensors."""

import errno
import os
import sys
from ctypes import addressof
from math import lcm
from pathlib import Path
from typing import Any, NamedTuple

import torch

from outsize.backend.device.host import allocate_host, new_empty
from outsize.backend.kernels import library
from outsize.backend.kernels.base import AttentionMetadata, ScoreParams
from outsize.backend.kernels.library import DTYPES, BlocksArgs, WeightArgs
from outsize.backend.kernels.portable import PortableKernels
from outsize.checkpoint.ggml_blocks import BlockLayout
from outsize.checkpoint.quant_layout import PackedExtent, PackedTensor
from outsize.checkpoint.stored_tensor import Extent

_INTERLEAVED_VALUES = 1 << 18


def workspace_bytes(threads: int) -> int:
    return library.SHARED_BYTES + threads * library.THREAD_BYTES


def _address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


class _Interleaved(NamedTuple):
    """An unquantized weight whose heads are stored as `BlockLayout` describes."""

    stored: Any
    head_rows: int


_Prepared = WeightArgs | BlocksArgs | _Interleaved | torch.Tensor | PackedTensor


def _whole_blocks(extent: PackedExtent) -> BlockLayout | None:
    """Its packing, if the kernels can take its rows as they are stored."""
    packing = extent.packing
    if (
        not isinstance(packing, BlockLayout)
        or packing.shift
        or lcm(4, packing.head_rows or 1) > library.PANEL_ROWS
    ):
        return None
    is_whole = extent.strides == (packing.shape[1], 1) and extent.values == extent.box
    return packing if is_whole and extent.shape[1] <= 2 * library.MAX_INPUTS else None


class CompiledKernels:
    """Implements `Kernels`, with a few fused steps besides. Calls share one workspace, so one may run at a time."""

    reads_files = sys.platform != "win32"

    def __init__(self, build: Path, threads: int) -> None:
        self._library = library.open_library(build)
        self._memory = allocate_host(workspace_bytes(threads))
        self._workspace = library.WorkspaceArgs(self._memory.data_ptr(), threads)
        self._space = addressof(self._workspace)
        self._portable = PortableKernels()

    def prepare(self, weight: torch.Tensor | PackedTensor) -> _Prepared:
        if isinstance(weight, PackedTensor):
            return self._prepare_packed(weight)
        if weight.dtype not in DTYPES or 1 not in weight.stride():
            return weight
        if weight.shape[1] > 2 * library.MAX_INPUTS:
            return weight
        prepared = WeightArgs(
            weight.data_ptr(), DTYPES[weight.dtype], *weight.shape, *weight.stride()
        )
        prepared.owner = weight
        return prepared

    def _prepare_packed(self, weight: PackedTensor) -> _Prepared:
        packing, cells = _whole_blocks(weight.extent), weight.cells
        if packing and packing.name in library.FORMATS:
            places = cells[0].data_ptr(), cells[1].data_ptr() if len(cells) > 1 else None
            format = library.FORMATS.index(packing.name)
            prepared = BlocksArgs(
                *places, format, *weight.shape, cells[0].stride(0), packing.head_rows
            )
            prepared.owner = weight
            return prepared
        if (
            packing
            and (dtype := packing.format.dtype)
            and packing.head_rows
            and not cells[0].data_ptr() % dtype.itemsize
        ):
            return _Interleaved(self.prepare(cells[0].view(dtype)), packing.head_rows)
        return weight

    @staticmethod
    def prepare_in_file(descriptor: int, slab: Extent) -> _Prepared | None:
        """A weight that `matmul` reads as it goes, for at most `FEW_TOKENS` rows of `x`. None if it cannot."""
        ((raw, _), *others), (outputs, inputs) = slab.reads, slab.shape
        if others or raw.pitch or raw.strides != (raw.shape[1], 1) or inputs > library.MAX_INPUTS:
            return None
        if not isinstance(slab, PackedExtent):
            return (
                WeightArgs(
                    None, DTYPES[raw.dtype], outputs, inputs, inputs, 1, descriptor, raw.offset
                )
                if raw.dtype in DTYPES
                else None
            )
        if not (packing := _whole_blocks(slab)):
            return None
        if dtype := packing.format.dtype:
            plain = WeightArgs(
                None, DTYPES[dtype], outputs, inputs, inputs, 1, descriptor, raw.offset
            )
            return _Interleaved(plain, packing.head_rows) if packing.head_rows else plain
        if lcm(4, packing.head_rows or 1) * raw.shape[1] > library.PANEL_BYTES:
            return None
        format = library.FORMATS.index(packing.name)
        return BlocksArgs(
            None,
            None,
            format,
            outputs,
            inputs,
            raw.shape[1],
            packing.head_rows,
            descriptor,
            raw.offset,
        )

    def matmul(
        self,
        x: torch.Tensor,
        weight: Any,
        out: torch.Tensor,
        bias: torch.Tensor | None,
        add: bool,
        same_x: bool = False,
    ) -> None:
        if type(weight) is WeightArgs:
            multiply = self._library.outsize_matmul
        elif type(weight) is BlocksArgs:
            multiply, x = (
                self._library.outsize_matmul_blocks,
                x if x.stride(1) == 1 else x.contiguous(),
            )
        elif type(weight) is _Interleaved:
            return self._matmul_interleaved(x, weight, out, bias, add)
        else:
            self._workspace.packed = 0
            return self._portable.matmul(x, weight, out, bias, add)
        error = multiply(
            self._space,
            addressof(weight),
            x.data_ptr(),
            DTYPES[x.dtype],
            *x.stride(),
            x.shape[0],
            out.data_ptr(),
            DTYPES[out.dtype],
            out.stride(0),
            _address(bias),
            add,
            same_x,
        )
        if error:
            raise (
                OSError(error, os.strerror(error))
                if error > 0
                else OSError(errno.EIO, "the file ends early")
            )

    def _matmul_interleaved(
        self,
        x: torch.Tensor,
        weight: _Interleaved,
        out: torch.Tensor,
        bias: torch.Tensor | None,
        add: bool,
    ) -> None:
        step = max(1, _INTERLEAVED_VALUES // out.shape[1])
        for rows, target in zip(x.split(step), out.split(step), strict=True):
            self.matmul(rows, weight.stored, product := torch.empty(target.shape), None, False)
            product = (
                product.view(len(rows), -1, weight.head_rows // 2, 2).transpose(2, 3).flatten(1)
            )
            product = product if bias is None else product.add_(bias)
            target.add_(product) if add else target.copy_(product)
        self._workspace.packed = 0

    def attend(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        metadata: AttentionMetadata,
        score_params: ScoreParams,
        log_sums: torch.Tensor | None = None,
    ) -> torch.Tensor:
        heads, num_tokens, key_dim = queries.shape
        kv_heads, _, value_dim = values.shape
        q, k, v = queries.stride(), keys.stride(), values.stride()
        dense = q[2] == k[2] == v[2] == 1 and queries.dtype == keys.dtype == values.dtype
        if not dense or max(key_dim, value_dim) > library.MAX_HEAD_DIM:
            return self._portable.attend(queries, keys, values, metadata, score_params, log_sums)
        out = new_empty(queries, num_tokens, heads, value_dim)
        arguments = library.AttentionArgs(
            queries.data_ptr(),
            keys.data_ptr(),
            values.data_ptr(),
            out.data_ptr(),
            _address(log_sums),
            _address(score_params.slopes),
            metadata.first_keys.data_ptr(),
            metadata.last_keys.data_ptr(),
            metadata.span_starts.data_ptr(),
            metadata.pages.data_ptr(),
            DTYPES[queries.dtype],
            *metadata.pages.shape,
            metadata.page_shift,
            heads,
            kv_heads,
            key_dim,
            value_dim,
            q[0],
            q[1],
            k[0],
            k[1],
            v[0],
            v[1],
            score_params.scale,
            score_params.softcap or 0.0,
        )
        self._library.outsize_attention(self._space, addressof(arguments))
        return out

    def rms_norm(self, x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        """`x` and `weight` are contiguous, and of one dtype."""
        out, width = new_empty(x, *x.shape), x.shape[-1]
        self._library.outsize_rms_norm(
            self._space,
            DTYPES[x.dtype],
            x.data_ptr(),
            weight.data_ptr(),
            out.data_ptr(),
            x.numel() // width,
            width,
            epsilon,
        )
        return out

    def rotate(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        """RoPE on [1, heads, tokens, dim], laid out token by token. `cos` and `sin` are contiguous [1, tokens, dim]."""
        _, heads, num_tokens, dim = x.shape
        out = new_empty(x, 1, num_tokens, heads, dim).transpose(1, 2)
        self._library.outsize_rotate(
            self._space,
            DTYPES[x.dtype],
            x.data_ptr(),
            cos.data_ptr(),
            sin.data_ptr(),
            out.data_ptr(),
            num_tokens,
            heads,
            dim,
        )
        return out

    def silu_gate(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        """Overwrites `gate` with `silu(gate) * up`. Both are contiguous, and of one shape and dtype."""
        width = gate.shape[-1]
        self._library.outsize_silu_gate(
            self._space,
            DTYPES[gate.dtype],
            gate.data_ptr(),
            up.data_ptr(),
            gate.numel() // width,
            width,
        )
        return gate

    def evict(self, buffer: torch.Tensor) -> None:
        """Drops a contiguous tensor from the processor's caches."""
        self._library.outsize_evict(buffer.data_ptr(), buffer.nbytes)
