"""Keeps layers of the models' own caches in RAM or on disk, between the blocks that use them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from outsize.checkpoint.scratch_file import ScratchFile
from outsize.memory.kv_cache.page_pool import SequenceCache
from outsize.planner.plan import Tier

_MAX_TENSORS = 16  # of one layer; the file is sparse, so room for each costs nothing
_ALIGNMENT = 4096


def _tensors(layer: Any) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Where a cache layer keeps its states: in attributes, or dictionaries of them. Counters are left out."""
    for owner in (
        vars(layer),
        *(value for value in vars(layer).values() if isinstance(value, dict)),
    ):
        yield from (
            (owner, key)
            for key, value in owner.items()
            if isinstance(value, torch.Tensor) and value.ndim > 1
        )


class _Seat(NamedTuple):
    """One history's place in the file, and its tensors by layer and number: their copies, or their bytes on disk."""

    number: int
    in_ram: dict[tuple[int, int], torch.Tensor]
    on_disk: dict[tuple[int, int], int]


class CacheOffloader:
    """A parked tensor leaves a meta tensor in its place, which still tells its length and fails loudly if used.

    Keys and values that only grow are stored token by token, and only new ones are written.
    """

    def __init__(
        self,
        tiers: Mapping[int, Tier],
        layer_bytes: int,
        num_seats: int,
        device: torch.device,
        scratch: Path,
    ) -> None:
        self._tiers, self._device, self._num_seats = tiers, device, num_seats
        self.layers = list(tiers)
        self._stride = -(-layer_bytes // _ALIGNMENT) * _ALIGNMENT
        size = num_seats * len(tiers) * _MAX_TENSORS * self._stride
        self.file = (
            ScratchFile(scratch, size, keep_cached=True) if Tier.DISK in tiers.values() else None
        )
        self._seats: dict[SequenceCache, _Seat] = {}
        self.bytes_read = 0

    def release(self, seq_cache: SequenceCache) -> None:
        self._seats.pop(seq_cache, None)

    def _offset(self, seat: _Seat, layer: int, index: int) -> int:
        return (
            (seat.number * len(self.layers) + self.layers.index(layer)) * _MAX_TENSORS + index
        ) * self._stride

    def park(self, seq_cache: SequenceCache, layer: int) -> None:
        if seq_cache not in self._seats:
            number = min(
                set(range(self._num_seats)) - {seat.number for seat in self._seats.values()}
            )
            self._seats[seq_cache] = _Seat(number, {}, {})
        seat, own = self._seats[seq_cache], seq_cache.cache.layers[layer]
        for index, (owner, key) in enumerate(list(_tensors(own))[:_MAX_TENSORS]):
            tensor = owner[key]
            if self._tiers[layer] is Tier.RAM:
                seat.in_ram[layer, index] = tensor.cpu()
            elif self.file and 0 < tensor.nbytes <= self._stride:
                only_grows = key in ("keys", "values") and type(own).__name__ == "DynamicLayer"
                done_bytes = seat.on_disk.get((layer, index), 0) * only_grows
                by_token = tensor.movedim(-2, 0)
                fresh = (
                    by_token[done_bytes * len(by_token) // tensor.nbytes :]
                    .cpu()
                    .reshape(-1)
                    .contiguous()
                )
                self.file.write(
                    self._offset(seat, layer, index) + done_bytes, fresh.view(torch.uint8)
                )
                seat.on_disk[layer, index] = tensor.nbytes
            else:
                continue
            owner[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    def fetch(self, seq_cache: SequenceCache, layer: int) -> None:
        """Brings a layer back, and asks the disk for the next."""
        if (seat := self._seats.get(seq_cache)) is None:
            return
        for index, (owner, key) in enumerate(_tensors(seq_cache.cache.layers[layer])):
            if (layer, index) in seat.in_ram:
                owner[key] = seat.in_ram.pop((layer, index)).to(self._device)
            elif self.file and owner[key].is_meta:
                data = torch.empty(owner[key].movedim(-2, 0).shape, dtype=owner[key].dtype)
                self.file.read(self._offset(seat, layer, index), data.view(-1).view(torch.uint8))
                self.bytes_read += data.nbytes
                owner[key] = data.to(self._device).movedim(0, -2).contiguous()
        following = self.layers[(self.layers.index(layer) + 1) % len(self.layers)]
        for index in range(_MAX_TENSORS):
            if self.file and (num_bytes := seat.on_disk.get((following, index))):
                self.file.will_read(self._offset(seat, following, index), num_bytes)

    def close(self) -> None:
        if self.file:
            self.file.close()
