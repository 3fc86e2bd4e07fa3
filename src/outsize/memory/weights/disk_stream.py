"""Streams the slabs whose tier is the disk into RAM."""

import threading
from collections.abc import Sequence

import torch

from outsize.checkpoint.stored_tensor import Extent
from outsize.checkpoint.weight_files import WeightFiles
from outsize.memory.prefetch_ring import PrefetchRing, Slot

# Several reads in flight keep the disk busy while a reader waits for the interpreter.
_MIN_READERS = 3
_MAX_READERS = 8
_NUM_PROBED_SLABS = 16
_MIN_WARM_FRACTION = 0.8  # of the probed slabs
_PROBE_STRIDE = 0.382  # of a slab; steps by the golden ratio do not come back to the same page


class DiskStream:
    """A prefetch ring that is fed from the checkpoint's files.

    `io` is "cached", "direct" or "auto". With "auto", reads go through the page cache for as long
    as the slabs stay in it, and bypass it from then on.
    """

    def __init__(
        self,
        files: WeightFiles,
        cycle: Sequence[Extent],
        buffers: Sequence[torch.Tensor],
        io: str,
    ) -> None:
        self._files = files
        self._io = io
        num_readers = min(max(_MIN_READERS, len(buffers) // 2), _MAX_READERS)
        self.ring = PrefetchRing(cycle, buffers, self._read_slab, num_readers)
        self.bytes_read = 0
        self._bytes_read_lock = threading.Lock()
        self.is_warm = False
        """Whether the slabs were in the page cache when this forward step began."""
        self._num_cold_steps = 0
        stride = max(1, len(cycle) // _NUM_PROBED_SLABS)
        self._probed = [_first_read(slab) for slab in cycle[::stride]]

    def begin_step(self) -> None:
        """Find out whether the slabs are in the page cache, and choose how to read them."""
        if self._io == "direct" or not self._probed:
            return
        self.is_warm = self._probe_page_cache()
        self._num_cold_steps = 0 if self.is_warm else self._num_cold_steps + 1
        if self._io == "auto" and self._num_cold_steps > 1:
            # A whole step's slabs went through the page cache, and did not stay.
            self._io = "direct"

    def add_bytes_read(self, num_bytes: int) -> None:
        """Count bytes that were read from the files. Any thread may call this."""
        with self._bytes_read_lock:
            self.bytes_read += num_bytes

    def _probe_page_cache(self) -> bool:
        """Return whether most of the probed slabs are in the page cache."""
        # Asking about a page brings it in, so each cold step asks about other ones.
        fraction = (0.5 + _PROBE_STRIDE * self._num_cold_steps) % 1
        num_hits = sum(
            self._files[extent.file].is_cached(extent.offset + int(extent.num_bytes * fraction))
            for extent in self._probed
        )
        return num_hits >= _MIN_WARM_FRACTION * len(self._probed)

    def _read_slab(self, slab: Extent, slot: Slot) -> torch.Tensor:
        data = self._files.fetch(slab, slot.buffer, direct=self._io == "direct")
        self.add_bytes_read(len(data))
        return data


def _first_read(slab: Extent) -> Extent:
    """Return the run of a file that holds the slab, less any scales that are stored apart."""
    extent, _ = slab.reads[0]
    return extent
