"""Calls the native CPU kernels on torch's tensors."""

import errno
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import addressof
from pathlib import Path
from typing import Any

import torch

from outsize.backend.device.host import allocate_host, new_empty
from outsize.backend.kernels import library, native_weights
from outsize.backend.kernels.base import AttentionMetadata, ScoreParams
from outsize.backend.kernels.compiled_recurrent import CompiledRecurrentKernels
from outsize.backend.kernels.library import (
    DTYPE_CODES,
    QuantizedWeightArgs,
    RotationArgs,
    WeightArgs,
)
from outsize.backend.kernels.native_weights import InterleavedWeight, NativeWeight
from outsize.backend.kernels.portable import PortableKernels
from outsize.backend.kernels.recurrent import RecurrentKernels
from outsize.backend.recording.native_calls import ReportingLibrary
from outsize.backend.recording.recorder import Recorder
from outsize.checkpoint.quant_layout import PackedTensor
from outsize.checkpoint.stored_tensor import Extent

# An interleaved weight's outputs are reordered through a temporary of at most so many elements.
_MAX_REORDERED_ELEMENTS = 1 << 18


def workspace_bytes(threads: int) -> int:
    """Return the RAM that `CompiledKernels` holds when it runs on so many threads."""
    return library.SHARED_BYTES + threads * library.THREAD_BYTES


class CompiledKernels:
    """Implements `Kernels` with one build of the native library, and adds a few fused operations.

    What the library cannot take goes to `PortableKernels`. All calls share one workspace, so only
    one may run at a time.
    """

    reads_files = sys.platform != "win32"
    """Whether `prepare_in_file` may be used."""

    def __init__(self, build: Path, threads: int) -> None:
        self._library: Any = library.open_library(build)
        self._memory = allocate_host(workspace_bytes(threads))
        self._workspace = library.WorkspaceArgs(
            memory=self._memory.data_ptr(), threads=threads, shared_bytes=library.SHARED_BYTES
        )
        self._workspace_address = addressof(self._workspace)
        self._fallback = PortableKernels()
        self.recurrent: RecurrentKernels = CompiledRecurrentKernels(self._library, self._workspace)

    def prepare(
        self, weight: torch.Tensor | PackedTensor
    ) -> NativeWeight | torch.Tensor | PackedTensor:
        """Describe a weight to the library, or return it as it is if the library cannot take it."""
        if isinstance(weight, PackedTensor):
            described = native_weights.describe_packed_tensor(weight)
        else:
            described = native_weights.describe_tensor(weight)
        return weight if described is None else described

    @staticmethod
    def prepare_in_file(descriptor: int, slab: Extent) -> NativeWeight | None:
        """Return a weight that `matmul` reads from an open file as it goes, or None if it cannot.

        Such a weight can be multiplied by at most `FEW_TOKENS` tokens.
        """
        return native_weights.describe_slab_in_file(descriptor, slab)

    def matmul(
        self,
        x: torch.Tensor,
        weight: Any,
        out: torch.Tensor,
        bias: torch.Tensor | None,
        add: bool,
        same_x: bool = False,
    ) -> None:
        """Multiply as `Kernels.matmul` says. Raise `OSError` if a weight's file cannot be read."""
        if type(weight) is WeightArgs:
            multiply = self._library.outsize_matmul
        elif type(weight) is QuantizedWeightArgs:
            multiply = self._library.outsize_matmul_blocks
            if x.stride(1) != 1:
                x = x.contiguous()
        elif type(weight) is InterleavedWeight:
            self._matmul_interleaved(x, weight, out, bias, add)
            return
        else:
            # The next call may promise `same_x`, and this `x` will not be in the workspace.
            self._forget_tokens()
            self._fallback.matmul(x, weight, out, bias, add)
            return
        status = multiply(
            self._workspace_address,
            addressof(weight),
            x.data_ptr(),
            DTYPE_CODES[x.dtype],
            *x.stride(),
            x.shape[0],
            out.data_ptr(),
            DTYPE_CODES[out.dtype],
            out.stride(0),
            _address_of(bias),
            add,
            same_x,
        )
        if status:
            raise _read_error(status)

    def _matmul_interleaved(
        self,
        x: torch.Tensor,
        weight: InterleavedWeight,
        out: torch.Tensor,
        bias: torch.Tensor | None,
        add: bool,
    ) -> None:
        """Multiply by the rows as they are stored, and then put each head's outputs in order."""
        num_tokens = max(1, _MAX_REORDERED_ELEMENTS // out.shape[1])
        for x_part, out_part in zip(x.split(num_tokens), out.split(num_tokens), strict=True):
            result = torch.empty(out_part.shape)
            self.matmul(x_part, weight.stored, result, bias=None, add=False)
            # [tokens, heads, head_rows / 2, 2] becomes [tokens, heads, 2, head_rows / 2].
            result = result.view(len(x_part), -1, weight.head_rows // 2, 2)
            result = result.transpose(2, 3).flatten(1)
            if bias is not None:
                result.add_(bias)
            if add:
                out_part.add_(result)
            else:
                out_part.copy_(result)
        # The workspace holds only the last part of `x`.
        self._forget_tokens()

    def _forget_tokens(self) -> None:
        self._workspace.token_layout = library.NO_TOKEN_LAYOUT
        if isinstance(self._library, ReportingLibrary):
            self._library.recorder.add(self._forget_tokens)

    def matmul_heads(self, x: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> None:
        """Multiply as `Kernels.matmul_heads` says."""
        first_weight = native_weights.describe_tensor(weights[0])
        if first_weight is None:
            self._fallback.matmul_heads(x, weights, out)
            return
        self._library.outsize_matmul_heads(
            self._workspace_address,
            addressof(first_weight),
            weights.stride(0),
            len(weights),
            x.data_ptr(),
            *x.stride()[:2],
            len(x),
            out.data_ptr(),
            *out.stride()[:2],
        )

    def attend(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        metadata: AttentionMetadata | Callable[[], AttentionMetadata],
        score_params: ScoreParams,
        log_sums: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Compute paged attention as `Kernels.attend` says.

        To be recorded, `metadata` has to be a function that gives each step's, and keeps it alive.
        """
        num_heads, num_tokens, key_dim = queries.shape
        num_kv_heads, _, value_dim = values.shape
        query_strides = queries.stride()
        key_strides = keys.stride()
        value_strides = values.stride()
        is_supported = (
            query_strides[2] == key_strides[2] == value_strides[2] == 1
            and queries.dtype == keys.dtype == values.dtype
            and max(key_dim, value_dim) <= library.MAX_HEAD_DIM
        )
        if not is_supported:
            metadata = metadata() if callable(metadata) else metadata
            return self._fallback.attend(queries, keys, values, metadata, score_params, log_sums)

        out = new_empty(queries, num_tokens, num_heads, value_dim)
        args = library.AttentionArgs(
            queries=queries.data_ptr(),
            keys=keys.data_ptr(),
            values=values.data_ptr(),
            out=out.data_ptr(),
            log_sums=_address_of(log_sums),
            slopes=_address_of(score_params.slopes),
            dtype=DTYPE_CODES[queries.dtype],
            heads=num_heads,
            kv_heads=num_kv_heads,
            key_dim=key_dim,
            value_dim=value_dim,
            query_head_stride=query_strides[0],
            query_stride=query_strides[1],
            key_head_stride=key_strides[0],
            key_stride=key_strides[1],
            value_head_stride=value_strides[0],
            value_stride=value_strides[1],
            scale=score_params.scale,
            softcap=score_params.softcap or 0.0,
        )
        if callable(metadata):
            self._library.recorder.call_live(lambda: _set_metadata(args, metadata()))
        else:
            _set_metadata(args, metadata)
        self._library.outsize_attention(self._workspace_address, addressof(args))
        return out

    def write_slots(self, rows: torch.Tensor, pool: torch.Tensor, slots: torch.Tensor) -> None:
        """Copy [heads, tokens, dim] `rows` to those int64 `slots` of a [heads, slots, dim] pool."""
        rows = rows if rows.stride(2) == 1 else rows.contiguous()
        num_heads, num_tokens, dim = rows.shape
        self._library.outsize_write_slots(
            rows.data_ptr(),
            *(stride * rows.itemsize for stride in rows.stride()[:2]),
            pool.data_ptr(),
            *(stride * pool.itemsize for stride in pool.stride()[:2]),
            slots.data_ptr(),
            num_heads,
            num_tokens,
            dim * rows.itemsize,
        )

    def bind(self, name: str) -> Callable[..., int]:
        """Return one of the library's functions, with the workspace as its first argument.

        It may be called for as long as this object lives.
        """
        return lambda *args: getattr(self._library, name)(self._workspace_address, *args)

    @contextmanager
    def reporting_to(self, recorder: Recorder) -> Iterator[None]:
        """Tell `recorder` of every call of the library that is made within the context."""
        plain_library = self._library
        self._library = ReportingLibrary(plain_library, recorder)
        try:
            yield
        finally:
            self._library = plain_library

    def rms_norm(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        epsilon: float,
        shift: float = 0.0,
        gate: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Normalize the last dimension, and multiply by `weight + shift` and by `silu(gate)`.

        All must be of one dtype. `weight` and `gate` must be contiguous.
        """
        shape = x.shape
        width = row_stride = shape[-1]
        if not x.is_contiguous():
            x = x.reshape(-1, width)
            x = x if x.stride(1) == 1 else x.contiguous()
            row_stride = x.stride(0)
        out = new_empty(x, *shape)
        self._library.outsize_rms_norm(
            self._workspace_address,
            DTYPE_CODES[x.dtype],
            x.data_ptr(),
            row_stride,
            weight.data_ptr(),
            _address_of(gate),
            out.data_ptr(),
            x.numel() // width,
            width,
            epsilon,
            shift,
        )
        return out

    def rotate(
        self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, rotation: RotationArgs
    ) -> torch.Tensor:
        """Apply RoPE to an `x` of [1, heads, tokens, dim], whose last dimension is contiguous.

        `cos` and `sin` must be contiguous, and of [1, tokens, rotation.angle_stride].
        """
        _, num_heads, num_tokens, dim = x.shape
        _, head_stride, token_stride, _ = x.stride()
        out = new_empty(x, 1, num_tokens, num_heads, dim).transpose(1, 2)
        self._library.outsize_rotate(
            self._workspace_address,
            DTYPE_CODES[x.dtype],
            addressof(rotation),
            x.data_ptr(),
            head_stride,
            token_stride,
            cos.data_ptr(),
            sin.data_ptr(),
            out.data_ptr(),
            num_heads,
            num_tokens,
            dim,
        )
        return out

    def rotate_both(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        cos: torch.Tensor,
        sin: torch.Tensor,
        rotation: RotationArgs,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Apply `rotate` to queries and to keys."""
        return self.rotate(queries, cos, sin, rotation), self.rotate(keys, cos, sin, rotation)

    def silu_gate(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        """Overwrite `gate` with `silu(gate) * up`, and return it.

        Both must be contiguous, and of one shape and dtype.
        """
        width = gate.shape[-1]
        num_rows = gate.numel() // width
        self._library.outsize_silu_gate(
            self._workspace_address,
            DTYPE_CODES[gate.dtype],
            gate.data_ptr(),
            up.data_ptr(),
            num_rows,
            width,
        )
        return gate

    def evict(self, buffer: torch.Tensor) -> None:
        """Drop a contiguous tensor from the processor's caches."""
        self._library.outsize_evict(buffer.data_ptr(), buffer.nbytes)


def _set_metadata(args: library.AttentionArgs, metadata: AttentionMetadata) -> None:
    args.first_keys = metadata.first_keys.data_ptr()
    args.last_keys = metadata.last_keys.data_ptr()
    args.span_starts = metadata.span_starts.data_ptr()
    args.pages = metadata.pages.data_ptr()
    args.spans, args.pages_stride = metadata.pages.shape
    args.page_shift = metadata.page_shift


def _address_of(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _read_error(status: int) -> OSError:
    """Return the error for a native matmul's status: an errno, or -1 at the end of the file."""
    if status > 0:
        return OSError(status, os.strerror(status))
    return OSError(errno.EIO, "the file ends early")
