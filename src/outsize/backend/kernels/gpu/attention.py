"""Launches paged attention, once for all of a chunk's sequences."""

from dataclasses import replace
from typing import NamedTuple

import torch

from outsize.backend.kernels import portable
from outsize.backend.kernels.base import AttentionMetadata, ScoreParams
from outsize.backend.kernels.gpu.attention_table import (
    MIN_TILE_ROWS,
    Tiling,
    cut_into_tiles,
    pack_table,
)
from outsize.backend.kernels.gpu.launcher import Launcher, padded_size
from outsize.backend.kernels.gpu.uploads import Uploads
from outsize.backend.kernels.portable import PortableKernels
from outsize.utils.integers import ceil_div

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MIN_PADDED_DIM = 16  # A tensor core takes no less.
_MAX_HEAD_DIM = 256
_MAX_LATENT_DIM = 512  # Only the smallest tiles of such heads fit in shared memory.
_PROGRAMS_TO_FILL_GPU = 256  # So many keep even the largest GPU busy.
_MAX_SPLITS = 64
_MIN_SPLIT_KEYS = 128
_MERGE_TILE_DIMS = 64
_MAX_TURING_TOKENS = 64
_TRIAL_TOKENS = 64


class _TileShape(NamedTuple):
    max_rows: int
    keys: int
    warps: int = 4
    stages: int = 2


class TritonAttention:
    """Does what `Kernels.attend` and `portable.add_key_weights` do."""

    def __init__(self, launcher: Launcher, uploads: Uploads) -> None:
        self._launcher = launcher
        self._uploads = uploads
        self._reference = PortableKernels()

    def attend(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        metadata: AttentionMetadata,
        score_params: ScoreParams,
        log_sums: torch.Tensor | None,
    ) -> torch.Tensor:
        """Compute paged attention as `Kernels.attend` says."""
        arguments = (queries, keys, values, metadata, score_params)
        shape = self._tile_shape(queries, keys, values)
        if shape is None:
            return self._reference.attend(*arguments, log_sums)
        num_heads, num_tokens, key_dim = queries.shape
        tiling = cut_into_tiles(metadata, num_heads // len(keys), shape.max_rows)
        out = queries.new_empty((num_tokens, num_heads, values.shape[2]))
        own_log_sums = log_sums
        if own_log_sums is None or not own_log_sums.is_contiguous():
            own_log_sums = queries.new_empty((num_tokens, num_heads), dtype=torch.float32)

        def launch() -> None:
            self._attend(*arguments, shape, tiling, out, own_log_sums)

        def trial() -> list[tuple[torch.Tensor, torch.Tensor]]:
            launch()
            tokens, sample = _last_tokens(metadata)
            expected = self._reference.attend(
                queries[:, tokens], keys, values, sample, score_params
            )
            return [(out[tokens], expected)]

        variant = (
            (num_heads, len(keys), key_dim, values.shape[2], queries.dtype, tiling.tile_rows),
            (_count_splits(tiling, len(keys)) > 1, *_score_options(score_params).values()),
        )
        if not self._launcher.try_launch("attention", variant, launch, trial):
            return self._reference.attend(*arguments, log_sums)
        if log_sums is not None and log_sums is not own_log_sums:
            log_sums.copy_(own_log_sums)
        return out

    def _attend(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        metadata: AttentionMetadata,
        score_params: ScoreParams,
        shape: _TileShape,
        tiling: Tiling,
        out: torch.Tensor,
        log_sums: torch.Tensor,
    ) -> None:
        num_kv_heads, _, value_dim = values.shape
        key_dim, tail_dim = _split_key_dim(keys.shape[2])
        num_splits = _count_splits(tiling, num_kv_heads)
        split_out, split_log_sums = out, log_sums
        if num_splits > 1:
            split_out = log_sums.new_empty((num_splits, *out.shape))
            split_log_sums = log_sums.new_empty((num_splits, *log_sums.shape))
        self._launcher.launch(
            "attention.attend",
            (len(tiling.tiles), num_kv_heads, num_splits),
            queries,
            keys,
            values,
            split_out,
            split_log_sums,
            _contiguous_slopes(score_params),
            self._uploads.get(metadata, pack_table, tiling, device=queries.device),
            float(score_params.scale),
            float(score_params.softcap or 0),
            *queries.stride()[:2],
            *keys.stride()[:2],
            *values.stride()[:2],
            tiling.num_tokens,
            tiling.num_spans,
            tiling.pages_offset,
            metadata.page_shift,
            GROUP_SIZE=len(queries) // num_kv_heads,
            KEY_DIM=key_dim,
            PADDED_KEY_DIM=_padded_dim(key_dim),
            TAIL_DIM=tail_dim,
            VALUE_DIM=value_dim,
            PADDED_VALUE_DIM=_padded_dim(value_dim),
            TILE_ROWS=tiling.tile_rows,
            TILE_KEYS=shape.keys,
            MIN_SPLIT_KEYS=_MIN_SPLIT_KEYS,
            **_score_options(score_params),
            num_warps=shape.warps,
            num_stages=shape.stages,
        )
        if num_splits > 1:
            self._launcher.launch(
                "attention.merge_splits",
                (log_sums.numel(), ceil_div(value_dim, _MERGE_TILE_DIMS)),
                split_out,
                split_log_sums,
                out,
                log_sums,
                log_sums.numel(),
                num_splits,
                VALUE_DIM=value_dim,
                MAX_SPLITS=_MAX_SPLITS,
                TILE_DIMS=_MERGE_TILE_DIMS,
            )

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
        arguments = (queries, keys, metadata, score_params, log_sums)
        num_heads, _, key_dim = queries.shape
        group_size = num_heads // len(keys)
        shape = self._tile_shape(queries, keys, keys)
        if shape is None or key_dim > _MAX_HEAD_DIM or totals.stride(1) != 1:
            portable.add_key_weights(*arguments, totals, total_pages)
            return
        tiling = cut_into_tiles(metadata, group_size, shape.max_rows)

        def launch(totals: torch.Tensor = totals) -> None:
            max_span_keys = int(metadata.last_keys.max() - metadata.first_keys.min()) + 1
            self._launcher.launch(
                "attention.add_key_weights",
                (ceil_div(max_span_keys, shape.keys), len(keys), tiling.num_spans),
                queries,
                keys,
                log_sums.contiguous(),
                totals,
                self._uploads.get(total_pages, torch.flatten, device=queries.device),
                _contiguous_slopes(score_params),
                self._uploads.get(metadata, pack_table, tiling, device=queries.device),
                float(score_params.scale),
                float(score_params.softcap or 0),
                *queries.stride()[:2],
                *keys.stride()[:2],
                totals.stride(0),
                total_pages.shape[1],
                tiling.num_tokens,
                tiling.num_spans,
                tiling.pages_offset,
                metadata.page_shift,
                GROUP_SIZE=group_size,
                KEY_DIM=key_dim,
                PADDED_KEY_DIM=_padded_dim(key_dim),
                TILE_ROWS=tiling.tile_rows,
                TILE_KEYS=shape.keys,
                **_score_options(score_params),
                num_warps=shape.warps,
                num_stages=1,
            )

        def trial() -> list[tuple[torch.Tensor, torch.Tensor]]:
            actual, expected = totals.new_zeros((2, *totals.shape))
            launch(actual)
            portable.add_key_weights(*arguments, expected, total_pages)
            return [(actual, expected)]

        options = _score_options(score_params).values()
        variant = (group_size, key_dim, queries.dtype, tiling.tile_rows, *options)
        if not self._launcher.try_launch("eviction", variant, launch, trial):
            portable.add_key_weights(*arguments, totals, total_pages)

    def _tile_shape(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> _TileShape | None:
        """Return the tile for these heads, or None if the programs cannot take them."""
        dtype = queries.dtype
        tensors = (queries, keys, values)
        if dtype not in _DTYPES or any(x.dtype is not dtype or x.stride(2) != 1 for x in tensors):
            return None
        dim = max(_split_key_dim(keys.shape[2])[0], values.shape[2])
        uses_tensor_cores = self._launcher.has_tensor_cores and dtype is not torch.float32
        if dim > _MAX_HEAD_DIM:
            is_usable = dim <= _MAX_LATENT_DIM and uses_tensor_cores
            return _TileShape(MIN_TILE_ROWS, keys=16, warps=8, stages=1) if is_usable else None
        if uses_tensor_cores:
            return _TileShape(64, keys=64) if dim <= 128 else _TileShape(64, keys=32, warps=8)
        # PyTorch's own attention has tensor cores on Turing, which a prompt needs.
        if not self._launcher.has_tensor_cores and queries.shape[1] > _MAX_TURING_TOKENS:
            return None
        return _TileShape(MIN_TILE_ROWS, keys=16, warps=8, stages=1)


def _split_key_dim(dim: int) -> tuple[int, int]:
    """Return a wide key as two powers of two if it is their sum, and any other whole."""
    main_dim = 1 << (dim.bit_length() - 1)
    tail_dim = dim - main_dim
    if dim > _MAX_HEAD_DIM and tail_dim == _padded_dim(tail_dim):
        return main_dim, tail_dim
    return dim, 0


def _padded_dim(dim: int) -> int:
    return max(_MIN_PADDED_DIM, padded_size(dim))


def _count_splits(tiling: Tiling, num_kv_heads: int) -> int:
    """Return how many programs share each tile's keys, as in Flash-Decoding.

    It does not depend on the number of keys, so that a captured step serves any length.
    """
    return max(1, min(_MAX_SPLITS, _PROGRAMS_TO_FILL_GPU // (len(tiling.tiles) * num_kv_heads)))


def _last_tokens(metadata: AttentionMetadata) -> tuple[slice, AttentionMetadata]:
    """Return a few tokens from the end of a chunk, and their metadata as a chunk of their own."""
    *_, start, stop = metadata.span_starts.tolist()
    tokens = slice(max(start, stop - _TRIAL_TOKENS), stop)
    return tokens, replace(
        metadata,
        first_keys=metadata.first_keys[tokens],
        last_keys=metadata.last_keys[tokens],
        span_starts=torch.tensor([0, stop - tokens.start], dtype=torch.int32),
        pages=metadata.pages[-1:],
    )


def _score_options(score_params: ScoreParams) -> dict[str, bool]:
    return {"HAS_SOFTCAP": bool(score_params.softcap), "HAS_ALIBI": score_params.slopes is not None}


def _contiguous_slopes(score_params: ScoreParams) -> torch.Tensor | None:
    return None if score_params.slopes is None else score_params.slopes.contiguous()
