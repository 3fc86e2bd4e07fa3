"""Finds matrices whose rows or columns are stored in another order than the model's.

Such a matrix is many small extents, as when a GGUF reorders heads. Multiplying by each would be
slow, and a run of columns may share its quantized blocks with the next. So the matrix is
multiplied as it is stored, and its outputs or inputs are permuted instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch

from outsize.checkpoint.stored_tensor import Extent

_MAX_PERMUTED_SIZE = 1 << 17
"""A permutation holds an index for each row or column, so a large table is left as it is."""


@dataclass(frozen=True)
class Permutation:
    """How the indices of one dimension of a matrix move between the file and the model."""

    dim: int
    runs: tuple[range, ...]
    """Runs of the model's indices, in the stored order."""

    def to_stored_order(self, values: torch.Tensor) -> torch.Tensor:
        """Reorder the last dimension of `values`, from the model's order to the file's."""
        return values.index_select(-1, _indices(self.runs, values.device, inverse=False))

    def to_model_order(self, values: torch.Tensor) -> torch.Tensor:
        """Reorder the last dimension of `values`, from the file's order to the model's."""
        return values.index_select(-1, self.stored_indices(values.device))

    def stored_indices(self, device: torch.device) -> torch.Tensor:
        """Return where the file has each of the model's indices."""
        return _indices(self.runs, device, inverse=True)


@lru_cache(maxsize=256)  # All of a model's layers share a few.
def _indices(runs: tuple[range, ...], device: torch.device, *, inverse: bool) -> torch.Tensor:
    with torch.inference_mode(False):
        indices = torch.cat([torch.arange(run.start, run.stop) for run in runs])
        return (indices.argsort() if inverse else indices).to(device)


def in_stored_order(
    extents: Sequence[Extent], shape: tuple[int, int]
) -> tuple[Sequence[Extent], Permutation | None]:
    """Return a matrix as fewer extents in the file's order, with the permutation that this takes.

    If that would not save at least half of them, return the extents as they are.
    """
    for dim, other_dim in ((0, 1), (1, 0)):
        is_cut_one_way = all(extent.shape[other_dim] == shape[other_dim] for extent in extents)
        if len(extents) < 4 or not is_cut_one_way or shape[dim] > _MAX_PERMUTED_SIZE:
            continue
        ordered = sorted(extents, key=_position)
        joined = _join_neighbours(ordered, dim)
        runs = tuple(range(extent.place[dim].start, extent.place[dim].stop) for extent in ordered)
        if 2 * len(joined) <= len(extents) and ordered != list(extents):
            return joined, Permutation(dim, runs)
    return extents, None


def _position(extent: Extent) -> tuple[str, int, int]:
    """Order extents by where they lie. Packed ones may start in the same block."""
    first_read, _ = extent.reads[0]
    return first_read.file, first_read.offset, extent.offset


def _join_neighbours(ordered: Sequence[Extent], dim: int) -> list[Extent]:
    """Place extents one after another along `dim`, and join those that follow on in the file."""
    joined: list[Extent] = []
    start = 0
    for extent in ordered:
        placed = extent.shifted(dim, start - extent.origin[dim])
        start += extent.shape[dim]
        if joined:
            last = joined[-1]
            longer = last.narrow(dim, 0, last.shape[dim] + extent.shape[dim])
            if longer.narrow(dim, last.shape[dim], extent.shape[dim]) == placed:
                joined[-1] = longer
                continue
        joined.append(placed)
    return joined
