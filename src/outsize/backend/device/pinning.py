"""Pins RAM in place, and goes on without where the driver refuses, as WSL's does past a limit.

torch's own pinned allocator would round every buffer up to a power of two.
"""

import contextlib
from bisect import bisect_left, bisect_right, insort

import torch

from outsize.utils.reporter import Reporter
from outsize.utils.units import MiB, format_size

PAGE_TABLE_SHARE = 16 / 4096
"""From R580, NVIDIA's driver takes 16 bytes of RAM for each page that is pinned."""

_PIECE_BYTES = 256 * MiB


class PinnedMemory:
    """The RAM that one job has pinned for copies to `device`."""

    def __init__(self, device: torch.device, reporter: Reporter) -> None:
        self._device = device
        self._reporter = reporter
        self._pieces: list[torch.Tensor] = []
        self._edges: list[int] = []
        """The addresses at which the pieces end, in order."""
        self._has_warned = False

    def pin(self, host: torch.Tensor, in_pieces: bool) -> None:
        """Pin as `Accelerator.pin` says. The driver stages copies of what it refuses to pin."""
        if not host.nbytes:
            return
        unpinned_bytes = host.nbytes
        for piece in host.split(_PIECE_BYTES) if in_pieces else [host]:
            if not self._register(piece):
                self._warn_once(unpinned_bytes)
                return
            self._pieces.append(piece)
            insort(self._edges, piece.data_ptr() + piece.nbytes)
            unpinned_bytes -= piece.nbytes

    def _register(self, piece: torch.Tensor) -> bool:
        status = torch.cuda.cudart().cudaHostRegister(piece.data_ptr(), piece.nbytes, 0)
        if int(status) == 0:
            return True
        # CUDA keeps the error until the next launch reports it, so this launch does.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=self._device)
        return False

    def _warn_once(self, unpinned_bytes: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._reporter.warn(
                f"The driver would not pin {format_size(unpinned_bytes)} of RAM, "
                "so copies to the GPU will be slower."
            )

    def cuts(self, host: torch.Tensor) -> list[int]:
        """Return the offsets at which a copy of these bytes must be cut, to stay within pieces."""
        start = host.data_ptr()
        first = bisect_right(self._edges, start)
        stop = bisect_left(self._edges, start + host.nbytes)
        return [edge - start for edge in self._edges[first:stop]]

    def unpin_all(self) -> None:
        """Unpin everything. No copy may be under way."""
        while self._pieces:
            torch.cuda.cudart().cudaHostUnregister(self._pieces.pop().data_ptr())
        self._edges.clear()
