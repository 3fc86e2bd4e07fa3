"""The kernels on an NVIDIA GPU: cuBLAS for products, and Triton for attention, with one launch for all sequences."""

import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from outsize.backend.kernels import portable
from outsize.backend.kernels.base import AttentionMetadata, ScoreParams
from outsize.backend.kernels.portable import PortableKernels
from outsize.errors import first_line

_DTYPES = torch.float32, torch.bfloat16, torch.float16
_MAX_HEAD_DIM = 256  # wider tiles do not fit in shared memory
_FEW_ROWS = 16  # the least that a matrix unit takes
_ENOUGH_PROGRAMS = 256  # to keep the largest card busy
_MIN_PART_KEYS = 2048  # fewer take less time than merging the parts does


class _Table(NamedTuple):
    """A `AttentionMetadata` on the device, as kernels/triton_attention.py reads it."""

    data: torch.Tensor
    counts: tuple[int, ...]
    tile_rows: int
    num_tiles: int
    max_keys: int
    """Of any one span."""


def _make_table(
    metadata: AttentionMetadata, group: int, max_rows: int, device: torch.device
) -> _Table:
    first, last, starts = (
        t.numpy() for t in (metadata.first_keys, metadata.last_keys, metadata.span_starts)
    )
    spans = np.zeros((len(starts), 3), np.int32)
    spans[:, 0] = starts
    spans[:-1, 1], spans[:-1, 2] = (
        np.minimum.reduceat(first, starts[:-1]),
        np.maximum.reduceat(last, starts[:-1]),
    )
    tile_rows = _FEW_ROWS if np.diff(starts).max() * group <= _FEW_ROWS else max_rows
    rows = (starts * group).tolist()
    tiles = [
        (span, row)
        for span in range(len(rows) - 1)
        for row in range(rows[span], rows[span + 1], tile_rows)
    ]
    tiles.reverse()  # later tokens see more keys, so they start first
    pages = metadata.pages.numpy()
    data = np.concatenate([first, last, spans, np.array(tiles), pages], axis=None, dtype=np.int32)
    counts = len(first), len(pages), len(data) - pages.size, pages.shape[1], metadata.page_shift
    max_keys = int((spans[:, 2] - spans[:, 1]).max()) + 1
    return _Table(
        torch.from_numpy(data).to(device, non_blocking=True),
        counts,
        tile_rows,
        len(tiles),
        max_keys,
    )


def _width(dim: int) -> int:
    return max(16, 1 << (dim - 1).bit_length())


def _tile_shape(queries: torch.Tensor, widest: int) -> tuple[int, int]:
    """The most rows, and the keys."""
    if queries.dtype is torch.float32:
        return _FEW_ROWS, 32 if widest <= 128 else 16
    return 64, 64 if widest <= 128 else 32


def _fits(queries: torch.Tensor, *others: torch.Tensor) -> bool:
    return queries.dtype in _DTYPES and all(
        part.dtype is queries.dtype and part.stride(2) == 1 and part.shape[2] <= _MAX_HEAD_DIM
        for part in (queries, *others)
    )


@cache
def _programs() -> Any:
    return import_module("outsize.backend.kernels.triton_attention")


class TritonKernels(PortableKernels):
    """Implements `Kernels`. If Triton fails to compile, it warns once, and goes on as `PortableKernels`."""

    def __init__(self) -> None:
        self.failure: str | None = None
        self._uploaded: Any = (
            WeakIdKeyDictionary()
        )  # every layer of a pass is given the same objects

    def start(self, device: torch.device) -> None:
        """Starts Triton's runtime, which takes a second or two, so that the first token does not wait for it."""
        self._launched(
            lambda: _programs().touch[(1,)](torch.empty(1, dtype=torch.int32, device=device))
        )

    def _launched(self, launch: Callable[[], object]) -> bool:
        if self.failure is None:
            try:
                launch()
            except torch.OutOfMemoryError:
                raise
            except (
                Exception
            ) as error:  # no C compiler, no Python headers, an old card: each has its own type
                self.failure = first_line(error)
                warnings.warn(
                    f"Triton cannot be used, so attention takes the slower path: {self.failure}",
                    stacklevel=1,
                )
        return self.failure is None

    def _table(
        self, metadata: AttentionMetadata, group: int, max_rows: int, device: torch.device
    ) -> _Table:
        tables: dict[tuple[int, int], _Table] = self._uploaded.setdefault(metadata, {})
        if (group, max_rows) not in tables:
            tables[group, max_rows] = _make_table(metadata, group, max_rows, device)
        return tables[group, max_rows]

    def attend(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        metadata: AttentionMetadata,
        score_params: ScoreParams,
        log_sums: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if self.failure is not None or not _fits(queries, keys, values):
            return super().attend(queries, keys, values, metadata, score_params, log_sums)
        (heads, num_tokens, key_dim), (kv_heads, _, value_dim) = queries.shape, values.shape
        max_rows, tile_keys = _tile_shape(queries, max(key_dim, value_dim))
        table = self._table(metadata, heads // kv_heads, max_rows, queries.device)
        parts = max(
            1,
            min(_ENOUGH_PROGRAMS // (table.num_tiles * kv_heads), table.max_keys // _MIN_PART_KEYS),
        )
        out = queries.new_empty((parts * num_tokens, heads, value_dim))
        sums = log_sums
        if sums is None or parts > 1 or not sums.is_contiguous():
            sums = queries.new_empty((parts * num_tokens, heads), dtype=torch.float32)

        def launch() -> None:
            _programs().attend[table.num_tiles, kv_heads, parts](
                queries,
                keys,
                values,
                out,
                sums,
                _slopes(score_params),
                table.data,
                *_factors(score_params),
                *queries.stride()[:2],
                *keys.stride()[:2],
                *values.stride()[:2],
                *table.counts,
                heads // kv_heads,
                key_dim,
                _width(key_dim),
                value_dim,
                _width(value_dim),
                table.tile_rows,
                tile_keys,
                bool(score_params.softcap),
                score_params.slopes is not None,
                num_stages=2,
            )

        if not self._launched(launch):
            return super().attend(queries, keys, values, metadata, score_params, log_sums)
        if parts > 1:
            sums = sums.view(parts, num_tokens, heads)
            out = (
                (out.view(*sums.shape, value_dim) * sums.softmax(0)[..., None]).sum(0).to(out.dtype)
            )
            sums = sums if log_sums is None else sums.logsumexp(0)
        if log_sums is not None and sums is not log_sums:
            log_sums.copy_(sums)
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
        """`portable.add_key_weights`. No two spans may share a total."""

        def launch() -> None:
            (heads, _, key_dim), kv_heads = queries.shape, len(keys)
            max_rows, tile_keys = _tile_shape(queries, key_dim)
            table = self._table(metadata, heads // kv_heads, max_rows, queries.device)
            if (pages := self._uploaded.get(total_pages)) is None:
                pages = total_pages.contiguous().to(queries.device, non_blocking=True, copy=True)
                self._uploaded[total_pages] = pages
            _programs().add_key_weights[-(-table.max_keys // tile_keys), kv_heads, len(pages)](
                queries,
                keys,
                log_sums.contiguous(),
                totals,
                pages,
                _slopes(score_params),
                table.data,
                *_factors(score_params),
                *queries.stride()[:2],
                *keys.stride()[:2],
                totals.stride(0),
                pages.shape[1],
                *table.counts,
                heads // kv_heads,
                key_dim,
                _width(key_dim),
                table.tile_rows,
                tile_keys,
                bool(score_params.softcap),
                score_params.slopes is not None,
                num_stages=1,
            )

        if not (_fits(queries, keys) and totals.stride(1) == 1 and self._launched(launch)):
            portable.add_key_weights(
                queries, keys, metadata, score_params, log_sums, totals, total_pages
            )


def _slopes(score_params: ScoreParams) -> torch.Tensor | None:
    return None if score_params.slopes is None else score_params.slopes.contiguous()


def _factors(score_params: ScoreParams) -> tuple[float, float]:
    return float(score_params.scale), float(score_params.softcap or 0)
