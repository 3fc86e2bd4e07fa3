"""Streams the slabs that live on disk into RAM."""

import threading
from collections.abc import Collection, Sequence

import torch

from outsize.checkpoint.stored_tensor import Extent
from outsize.checkpoint.weight_files import WeightFiles
from outsize.memory.prefetch_ring import PrefetchRing, Slot

_READERS = range(
    3, 8
)  # several reads in flight keep the disk busy while a reader waits for the interpreter
_SAMPLES = 16


class DiskStream:
    """A ring fed from files, through the page cache for as long as the slabs stay in it."""

    def __init__(
        self,
        files: WeightFiles,
        cycle: Sequence[Extent],
        buffers: Sequence[torch.Tensor],
        io: str,
        routed: Collection[Extent],
    ) -> None:
        readers = min(max(_READERS.start, len(buffers) // 2), _READERS.stop)
        self.ring = PrefetchRing(cycle, buffers, self._fill, readers, routed=routed)
        self.bytes_read = 0
        self.is_warm = False
        """Whether the slabs were in the page cache when this pass began."""
        self._files, self._io = files, io
        certain = [slab for slab in cycle if slab not in routed]
        self._samples = [slab.reads[0][0] for slab in certain[:: max(1, len(certain) // _SAMPLES)]]
        self._cold_passes = 0
        self._counting = threading.Lock()

    def begin_pass(self) -> None:
        if self._io == "direct" or not self._samples:
            return
        # Asking brings that page in, so each cold pass asks about other ones.
        part = (0.5 + 0.382 * self._cold_passes) % 1
        hits = sum(
            self._files[s.file].is_cached(s.offset + int(s.num_bytes * part)) for s in self._samples
        )
        self.is_warm = hits >= 0.8 * len(self._samples)
        self._cold_passes = 0 if self.is_warm else self._cold_passes + 1
        if (
            self._io == "auto" and self._cold_passes > 1
        ):  # a whole pass went through the cache, and did not stay
            self._io = "direct"

    def count(self, num_bytes: int) -> None:
        with self._counting:
            self.bytes_read += num_bytes

    def _fill(self, slab: Extent, slot: Slot) -> torch.Tensor:
        data = self._files.fetch(slab, slot.buffer, direct=self._io == "direct")
        self.count(len(data))
        return data
