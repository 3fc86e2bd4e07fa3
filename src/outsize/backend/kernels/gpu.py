"""The kernels on an NVIDIA GPU: cuBLAS for matmuls, and Triton for attention.

Attention takes one launch for all sequences. The Triton programs are in triton_attention.py.
"""

import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from outsize.backend.kernels import portable
from outsize.backend.kernels.base import AttentionMetadata, ScoreParams
from outsize.backend.kernels.portable import PortableKernels
from outsize.backend.kernels.triton_table import MIN_TILE_ROWS, AttentionTable, upload_table
from outsize.errors import first_line
from outsize.utils.integers import ceil_div

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MIN_PADDED_DIM = 16  # A tensor core takes no less.
_MAX_HEAD_DIM = 256  # Wider tiles do not fit in shared memory.
_PROGRAMS_TO_FILL_GPU = 256  # So many keep even the largest GPU busy.
_MIN_KEYS_PER_SPLIT = 2048  # Fewer take less time than merging the splits does.


@cache
def _triton_programs() -> Any:
    """Import the Triton programs on first use, since Triton is large and may be missing."""
    return import_module("outsize.backend.kernels.triton_attention")


class TritonKernels(PortableKernels):
    """Implements `Kernels`, with attention in Triton.

    If Triton fails to compile, it warns once and goes on as `PortableKernels`.
    """

    def __init__(self) -> None:
        self.failure: str | None = None
        """Why Triton cannot be used, once that is known."""
        # Every layer of a forward step is given the same objects, so each is uploaded only once.
        self._uploads: Any = WeakIdKeyDictionary()

    def start(self, device: torch.device) -> None:
        """Start Triton's runtime, which takes a second or two, ahead of the first token."""

        def launch() -> None:
            _triton_programs().touch[(1,)](torch.empty(1, dtype=torch.int32, device=device))

        self._try_launch(launch)

    def attend(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        metadata: AttentionMetadata,
        score_params: ScoreParams,
        log_sums: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Compute paged attention as `Kernels.attend` says."""
        if self.failure is not None or not _is_supported(queries, keys, values):
            return super().attend(queries, keys, values, metadata, score_params, log_sums)
        num_heads, num_tokens, key_dim = queries.shape
        num_kv_heads, _, value_dim = values.shape
        group_size = num_heads // num_kv_heads
        max_tile_rows, tile_keys = _tile_shape(queries.dtype, max(key_dim, value_dim))
        table = self._table(metadata, group_size, max_tile_rows, queries.device)

        num_splits = _count_splits(table, num_kv_heads)
        out = queries.new_empty((num_splits * num_tokens, num_heads, value_dim))
        if log_sums is not None and num_splits == 1 and log_sums.is_contiguous():
            split_log_sums = log_sums
        else:
            split_log_sums = queries.new_empty(out.shape[:2], dtype=torch.float32)

        def launch() -> None:
            _triton_programs().attend[table.num_tiles, num_kv_heads, num_splits](
                queries,
                keys,
                values,
                out,
                split_log_sums,
                _contiguous_slopes(score_params),
                table.data,
                float(score_params.scale),
                float(score_params.softcap or 0),
                *queries.stride()[:2],
                *keys.stride()[:2],
                *values.stride()[:2],
                table.num_tokens,
                table.num_spans,
                table.pages_offset,
                table.pages_per_span,
                table.page_shift,
                GROUP_SIZE=group_size,
                KEY_DIM=key_dim,
                PADDED_KEY_DIM=_padded_dim(key_dim),
                VALUE_DIM=value_dim,
                PADDED_VALUE_DIM=_padded_dim(value_dim),
                TILE_ROWS=table.tile_rows,
                TILE_KEYS=tile_keys,
                HAS_SOFTCAP=bool(score_params.softcap),
                HAS_ALIBI=score_params.slopes is not None,
                num_stages=2,
            )

        if not self._try_launch(launch):
            return super().attend(queries, keys, values, metadata, score_params, log_sums)
        if num_splits > 1:
            return _merge_splits(out, split_log_sums, num_splits, log_sums)
        if log_sums is not None and split_log_sums is not log_sums:
            log_sums.copy_(split_log_sums)
        return out

    def add_key_weights(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        metadata: AttentionMetadata,
        score_params: ScoreParams,
        log_sums: torch.Tensor,
        totals: torch.Tensor,
        total_pages: torch.Tensor,
    ) -> None:
        """Do what `portable.add_key_weights` does. No two spans may share a slot of `totals`."""

        def launch() -> None:
            num_heads, _, key_dim = queries.shape
            num_kv_heads = len(keys)
            group_size = num_heads // num_kv_heads
            max_tile_rows, tile_keys = _tile_shape(queries.dtype, key_dim)
            table = self._table(metadata, group_size, max_tile_rows, queries.device)
            uploaded_pages = self._uploaded_pages(total_pages, queries.device)
            num_spans, total_pages_per_span = uploaded_pages.shape
            num_key_tiles = ceil_div(table.max_span_keys, tile_keys)
            _triton_programs().add_key_weights[num_key_tiles, num_kv_heads, num_spans](
                queries,
                keys,
                log_sums.contiguous(),
                totals,
                uploaded_pages,
                _contiguous_slopes(score_params),
                table.data,
                float(score_params.scale),
                float(score_params.softcap or 0),
                *queries.stride()[:2],
                *keys.stride()[:2],
                totals.stride(0),
                total_pages_per_span,
                table.num_tokens,
                table.num_spans,
                table.pages_offset,
                table.pages_per_span,
                table.page_shift,
                GROUP_SIZE=group_size,
                KEY_DIM=key_dim,
                PADDED_KEY_DIM=_padded_dim(key_dim),
                TILE_ROWS=table.tile_rows,
                TILE_KEYS=tile_keys,
                HAS_SOFTCAP=bool(score_params.softcap),
                HAS_ALIBI=score_params.slopes is not None,
                num_stages=1,
            )

        is_supported = _is_supported(queries, keys) and totals.stride(1) == 1
        if is_supported and self._try_launch(launch):
            return
        portable.add_key_weights(
            queries, keys, metadata, score_params, log_sums, totals, total_pages
        )

    def _try_launch(self, launch: Callable[[], None]) -> bool:
        """Call `launch` unless Triton has failed before, and return whether it ran."""
        if self.failure is not None:
            return False
        try:
            launch()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            # No C compiler, no Python headers and an old GPU each raise an error of their own type.
            self.failure = first_line(error)
            warnings.warn(
                f"Triton cannot be used, so attention takes the slower path: {self.failure}",
                stacklevel=1,
            )
            return False
        return True

    def _table(
        self, metadata: AttentionMetadata, group_size: int, max_tile_rows: int, device: torch.device
    ) -> AttentionTable:
        """Return `metadata` as a table on the device, uploading it on first use."""
        tables: dict[tuple[int, int], AttentionTable] = self._uploads.setdefault(metadata, {})
        tiling = (group_size, max_tile_rows)
        if tiling not in tables:
            tables[tiling] = upload_table(metadata, group_size, max_tile_rows, device)
        return tables[tiling]

    def _uploaded_pages(self, pages: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Return a copy of a page table on the device, uploading it on first use."""
        uploaded: torch.Tensor | None = self._uploads.get(pages)
        if uploaded is None:
            uploaded = pages.contiguous().to(device, non_blocking=True, copy=True)
            self._uploads[pages] = uploaded
        return uploaded


def _is_supported(queries: torch.Tensor, *others: torch.Tensor) -> bool:
    """Return whether the Triton programs can take these queries, keys and values."""
    if queries.dtype not in _DTYPES:
        return False
    return all(
        tensor.dtype is queries.dtype and tensor.stride(2) == 1 and tensor.shape[2] <= _MAX_HEAD_DIM
        for tensor in (queries, *others)
    )


def _tile_shape(dtype: torch.dtype, head_dim: int) -> tuple[int, int]:
    """Return the most rows in a tile, and the number of keys that it takes at a time."""
    is_narrow = head_dim <= 128
    if dtype is torch.float32:
        return MIN_TILE_ROWS, (32 if is_narrow else 16)
    return 64, (64 if is_narrow else 32)


def _padded_dim(dim: int) -> int:
    """Round a head dimension up to a power of two, as Triton's blocks must be."""
    return max(_MIN_PADDED_DIM, 1 << (dim - 1).bit_length())


def _count_splits(table: AttentionTable, num_kv_heads: int) -> int:
    """Return how many programs should share each tile's keys, as in Flash-Decoding."""
    splits_to_fill_gpu = _PROGRAMS_TO_FILL_GPU // (table.num_tiles * num_kv_heads)
    splits_worth_merging = table.max_span_keys // _MIN_KEYS_PER_SPLIT
    return max(1, min(splits_to_fill_gpu, splits_worth_merging))


def _merge_splits(
    split_out: torch.Tensor,  # [splits * tokens, heads, value_dim]
    split_log_sums: torch.Tensor,  # [splits * tokens, heads]
    num_splits: int,
    log_sums: torch.Tensor | None,
) -> torch.Tensor:
    """Weigh each split's output by its share of the softmax, and fill `log_sums` if it is given."""
    _, num_heads, value_dim = split_out.shape
    split_log_sums = split_log_sums.view(num_splits, -1, num_heads)
    split_out = split_out.view(*split_log_sums.shape, value_dim)
    out = (split_out * split_log_sums.softmax(0)[..., None]).sum(0).to(split_out.dtype)
    if log_sums is not None:
        log_sums.copy_(split_log_sums.logsumexp(0))
    return out


def _contiguous_slopes(score_params: ScoreParams) -> torch.Tensor | None:
    return None if score_params.slopes is None else score_params.slopes.contiguous()
