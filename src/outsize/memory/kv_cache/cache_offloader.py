"""Keeps layers of transformers' own caches in RAM or on disk, between the blocks that use them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from outsize.checkpoint.scratch_file import ScratchFile
from outsize.memory.kv_cache.page_pool import SequenceCache
from outsize.planner.plan import Tier
from outsize.utils.integers import round_up

_MAX_TENSORS_PER_LAYER = 16  # The file is sparse, so room for each costs nothing.
_FILE_ALIGNMENT_BYTES = 4096


@dataclass(frozen=True)
class _Offloaded:
    """One sequence's offloaded tensors, each known by its layer and its index in that layer."""

    region: int
    """Which part of the file is this sequence's."""
    in_ram: dict[tuple[int, int], torch.Tensor] = field(default_factory=dict)
    bytes_on_disk: dict[tuple[int, int], int] = field(default_factory=dict)


class CacheOffloader:
    """Moves one layer of a sequence's cache out to its tier, and back.

    An offloaded tensor leaves a meta tensor behind, which still tells its length and fails loudly
    if it is used. On disk, tensors are stored token by token, so that of keys and values that only
    grow, only the new ones are written.

    Args:
        tiers: The tier of each layer that is offloaded.
        layer_bytes: The most that one layer of one sequence takes.
        num_seats: How many sequences may have a cache at once.
        device: Where the model runs.
        scratch: The folder for the file.
    """

    def __init__(
        self,
        tiers: Mapping[int, Tier],
        layer_bytes: int,
        num_seats: int,
        device: torch.device,
        scratch: Path,
    ) -> None:
        self._tiers = tiers
        self._device = device
        self._num_regions = num_seats
        self._max_tensor_bytes = round_up(layer_bytes, _FILE_ALIGNMENT_BYTES)
        self._sequences: dict[SequenceCache, _Offloaded] = {}
        self.layers = list(tiers)
        """The layers that are offloaded."""
        self.bytes_read = 0
        self.file: ScratchFile | None = None
        if Tier.DISK in tiers.values():
            num_tensors = self._num_regions * len(tiers) * _MAX_TENSORS_PER_LAYER
            self.file = ScratchFile(scratch, num_tensors * self._max_tensor_bytes, keep_cached=True)

    def park(self, seq_cache: SequenceCache, layer: int) -> None:
        """Move a layer's tensors out to its tier."""
        if seq_cache not in self._sequences:
            self._sequences[seq_cache] = _Offloaded(self._find_free_region())
        offloaded = self._sequences[seq_cache]
        cache_layer = seq_cache.cache.layers[layer]
        is_dynamic = type(cache_layer).__name__ == "DynamicLayer"

        locations = list(_find_state_tensors(cache_layer))[:_MAX_TENSORS_PER_LAYER]
        for index, (owner, key) in enumerate(locations):
            tensor = owner[key]
            if self._tiers[layer] is Tier.RAM:
                offloaded.in_ram[layer, index] = tensor.cpu()
            elif self.file and 0 < tensor.nbytes <= self._max_tensor_bytes:
                written_bytes = 0
                if is_dynamic and key in ("keys", "values"):  # These only grow.
                    written_bytes = offloaded.bytes_on_disk.get((layer, index), 0)
                offset = self._file_offset(offloaded, layer, index)
                self.file.write(offset + written_bytes, _bytes_by_token(tensor, written_bytes))
                offloaded.bytes_on_disk[layer, index] = tensor.nbytes
            else:
                continue
            owner[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    def fetch(self, seq_cache: SequenceCache, layer: int) -> None:
        """Bring a layer's tensors back, and ask the disk for those of the next layer."""
        offloaded = self._sequences.get(seq_cache)
        if offloaded is None:
            return
        for index, (owner, key) in enumerate(_find_state_tensors(seq_cache.cache.layers[layer])):
            if (layer, index) in offloaded.in_ram:
                owner[key] = offloaded.in_ram.pop((layer, index)).to(self._device)
            elif self.file and owner[key].is_meta:
                offset = self._file_offset(offloaded, layer, index)
                owner[key] = self._read_tensor(self.file, offset, like=owner[key])
        if self.file:
            next_layer = self.layers[(self.layers.index(layer) + 1) % len(self.layers)]
            for index in range(_MAX_TENSORS_PER_LAYER):
                if num_bytes := offloaded.bytes_on_disk.get((next_layer, index)):
                    self.file.will_read(self._file_offset(offloaded, next_layer, index), num_bytes)

    def release(self, seq_cache: SequenceCache) -> None:
        """Forget a sequence's tensors, and free its part of the file."""
        self._sequences.pop(seq_cache, None)

    def close(self) -> None:
        """Close the scratch file."""
        if self.file:
            self.file.close()

    def _find_free_region(self) -> int:
        taken = {offloaded.region for offloaded in self._sequences.values()}
        return min(set(range(self._num_regions)) - taken)

    def _file_offset(self, offloaded: _Offloaded, layer: int, index: int) -> int:
        layers_before = offloaded.region * len(self.layers) + self.layers.index(layer)
        tensors_before = layers_before * _MAX_TENSORS_PER_LAYER + index
        return tensors_before * self._max_tensor_bytes

    def _read_tensor(self, file: ScratchFile, offset: int, like: torch.Tensor) -> torch.Tensor:
        by_token = torch.empty(like.movedim(-2, 0).shape, dtype=like.dtype)
        file.read(offset, by_token.view(-1).view(torch.uint8))
        self.bytes_read += by_token.nbytes
        return by_token.to(self._device).movedim(0, -2).contiguous()


def _bytes_by_token(tensor: torch.Tensor, skipped_bytes: int) -> torch.Tensor:
    """Return the bytes of a [..., tokens, dim] tensor, token by token, less the first so many."""
    by_token = tensor.movedim(-2, 0)
    first_token = skipped_bytes * len(by_token) // tensor.nbytes
    return by_token[first_token:].cpu().reshape(-1).contiguous().view(torch.uint8)


def _find_state_tensors(cache_layer: Any) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Yield the dictionary and the key of each state that a cache layer keeps.

    States are its attributes, or lie in dictionaries that are. Counters are left out.
    """
    attributes = vars(cache_layer)
    dictionaries = [value for value in attributes.values() if isinstance(value, dict)]
    for owner in (attributes, *dictionaries):
        for key, value in owner.items():
            if isinstance(value, torch.Tensor) and value.ndim > 1:
                yield owner, key
