"""Brings the small tables of a forward step to the GPU, once for all layers and without waiting."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from outsize.utils.integers import round_up
from outsize.utils.units import KiB

Send = Callable[[torch.Tensor, torch.device], torch.Tensor]

_GROWTH = 2
_ROOM_STEP_BYTES = 4 * KiB


def send_now(table: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Start to copy a table to new memory on `device`."""
    return table.to(device, non_blocking=True, copy=True)


class Uploads:
    """Remembers what has been uploaded, for as long as the value that it was made from lives."""

    def __init__(self) -> None:
        self._uploaded: Any = WeakIdKeyDictionary()
        self._send: Send = send_now

    def get(
        self,
        source: Any,
        pack: Callable[..., torch.Tensor],
        *settings: Hashable,
        device: torch.device,
    ) -> torch.Tensor:
        """Return `pack(source, *settings)`, a flat tensor of integers, on `device`."""
        tables: dict[Hashable, torch.Tensor] = self._uploaded.setdefault(source, {})
        key = (pack, settings)
        if key not in tables:
            tables[key] = self._send(pack(source, *settings), device)
        return tables[key]

    @contextmanager
    def sending_with(self, send: Send) -> Iterator[None]:
        """Give `send` every table that is needed within the context, and then forget them."""
        self._uploaded.clear()
        self._send = send
        try:
            yield
        finally:
            self._send = send_now
            self._uploaded.clear()


class FixedTables:
    """Keeps a step's tables at the addresses that its CUDA graph reads, and sends them in one copy.

    Each has room to grow to twice the size that it is given here.
    """

    def __init__(self, table_bytes: Sequence[int], device: torch.device) -> None:
        rooms = [round_up(_GROWTH * num_bytes, _ROOM_STEP_BYTES) for num_bytes in table_bytes]
        self._starts = list(accumulate(rooms, initial=0))
        self._on_host = torch.zeros(self._starts[-1], dtype=torch.uint8)
        self._on_device = torch.empty_like(self._on_host, device=device)
        self.num_placed = 0
        self._all_fit = True

    def place(self, table: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Write the step's next table, and return where it will be once `send` is called."""
        start, stop, *_ = *self._starts[self.num_placed :], 0, 0  # An extra table has no room.
        self.num_placed += 1
        if start + table.nbytes > stop:
            self._all_fit = False
            return torch.empty_like(table, device=device)
        self._on_host[start : start + table.nbytes] = table.view(torch.uint8)
        return self._on_device[start:stop].view(table.dtype)

    def send(self) -> bool:
        """Upload the tables and start afresh. Return False unless all were placed, and fitted."""
        is_complete = self._all_fit and self.num_placed == len(self._starts) - 1
        self.num_placed = 0
        if is_complete:
            self._on_device.copy_(self._on_host, non_blocking=True)
        return is_complete
