"""Joins neighbouring slabs of a matrix, so that one kernel call or one lookup covers them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from outsize.checkpoint.slabs import join
from outsize.checkpoint.stored_tensor import Extent


class SlabRun(NamedTuple):
    """One slab, or several that follow one another, with their bytes if they are resident."""

    extent: Extent
    data: torch.Tensor | None


def join_slabs(
    slabs: Sequence[Extent], resident: Mapping[Extent, torch.Tensor], *, join_streamed: bool
) -> list[SlabRun]:
    """Return `slabs` as the fewest runs. Those that are not resident join only if asked to."""
    runs: list[SlabRun] = []
    for slab in slabs:
        run = SlabRun(slab, resident.get(slab))
        joined = _join_runs(runs[-1], run, join_streamed) if runs else None
        if joined:
            runs[-1] = joined
        else:
            runs.append(run)
    return runs


def _join_runs(first: SlabRun, second: SlabRun, join_streamed: bool) -> SlabRun | None:
    """Return one run for both, if they are neighbours in the file and in memory."""
    extent = join(first.extent, second.extent)
    if not extent:
        return None
    if first.data is None and second.data is None:
        return SlabRun(extent, None) if join_streamed else None
    if first.data is None or second.data is None:
        return None
    if first.data.data_ptr() + len(first.data) != second.data.data_ptr():
        return None
    return SlabRun(extent, first.data.as_strided((extent.num_bytes,), (1,)))
