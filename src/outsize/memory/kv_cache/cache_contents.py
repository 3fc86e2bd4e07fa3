"""Copies one page of a sequence, or its recurrent states, out of the cache and back into it.

The bytes are the same in whichever tier a layer is. They come one layer at a time, so that copying
takes hardly any memory.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from outsize.backend.device.host import allocate_host
from outsize.memory.kv_cache.kv_cache import KVCache
from outsize.memory.kv_cache.page_pool import DROPPED, SequenceCache
from outsize.memory.kv_cache.page_stores import DiskStore, PlainStore
from outsize.memory.kv_cache.slot_cache import SlotArrayId, SlotCache
from outsize.planner.kv import PAGE_TOKENS

ReadInto = Callable[[memoryview], None]
"""Fills a buffer with the next bytes of what an export yielded."""


@dataclass(frozen=True)
class CacheContents:
    """The two parts of one rank's cache in packed mode."""

    kv_cache: KVCache
    slot_cache: SlotCache

    @property
    def page_bytes(self) -> int:
        """The bytes that `export_page` yields."""
        token_bytes = sum(shape.row_bytes for shape in self.kv_cache.shapes.values())
        indexes = [self.slot_cache.shapes[array] for array in self._arrays(are_indexes=True)]
        index_bytes = sum(shape.slots_per_page * shape.num_bytes for shape in indexes)
        return PAGE_TOKENS * token_bytes + index_bytes

    @property
    def states_bytes(self) -> int:
        """The bytes that `export_states` yields."""
        shapes = self.slot_cache.shapes
        return sum(shapes[array].num_bytes for array in self._arrays(are_indexes=False))

    def export_page(self, seq_cache: SequenceCache, index: int) -> Iterator[memoryview]:
        """Yield the keys, values and indexes of a sequence's page, which no layer has dropped."""
        for layer, shape in self.kv_cache.shapes.items():
            yield _bytes_of(self._read_rows(layer, seq_cache.pages[shape.window][index]))
        for array in self._arrays(are_indexes=True):
            slots = self._index_slots(array, seq_cache.pages[None][index])
            yield _bytes_of(self.slot_cache.read(array, slots))

    def import_page(self, seq_cache: SequenceCache, index: int, read_into: ReadInto) -> None:
        """Fill a sequence's page, in the layers that have not dropped it."""
        for layer, shape in self.kv_cache.shapes.items():
            rows = torch.empty((PAGE_TOKENS, shape.row_bytes), dtype=torch.uint8)
            read_into(_bytes_of(rows))
            page = seq_cache.pages[shape.window][index]
            if page != DROPPED:
                self._write_rows(layer, page, rows)
        for array in self._arrays(are_indexes=True):
            slots = self._index_slots(array, seq_cache.pages[None][index])
            self._import_slots(array, slots, read_into)

    def export_states(self, slot: int) -> Iterator[memoryview]:
        """Yield the recurrent states that are in a slot."""
        for array in self._arrays(are_indexes=False):
            yield _bytes_of(self.slot_cache.read(array, torch.tensor([slot])))

    def import_states(self, slot: int, read_into: ReadInto) -> None:
        """Fill a slot of every recurrent state."""
        for array in self._arrays(are_indexes=False):
            self._import_slots(array, torch.tensor([slot]), read_into)

    def _arrays(self, *, are_indexes: bool) -> list[SlotArrayId]:
        shapes = self.slot_cache.shapes
        return [array for array in shapes if bool(shapes[array].group_tokens) == are_indexes]

    def _index_slots(self, array: SlotArrayId, page: int) -> torch.Tensor:
        num_slots = self.slot_cache.shapes[array].slots_per_page
        return torch.arange(page * num_slots, (page + 1) * num_slots)

    def _import_slots(self, array: SlotArrayId, slots: torch.Tensor, read_into: ReadInto) -> None:
        shape = self.slot_cache.shapes[array]
        values = torch.empty((len(slots), *shape.shape), dtype=shape.dtype)
        read_into(_bytes_of(values))
        self.slot_cache.write(array, slots, values)

    def _read_rows(self, layer: int, page: int) -> torch.Tensor:
        store = self.kv_cache.stores[layer]
        shape = self.kv_cache.shapes[layer]
        if isinstance(store, PlainStore):
            slots = slice(page * PAGE_TOKENS, (page + 1) * PAGE_TOKENS)
            return shape.encode(store.keys[:, slots], store.values[:, slots])
        if isinstance(store, DiskStore):
            rows = allocate_host(PAGE_TOKENS * shape.row_bytes)
            store.read([page], rows)
            return rows
        return store.view_pages(page, 1)

    def _write_rows(self, layer: int, page: int, rows: torch.Tensor) -> None:
        store = self.kv_cache.stores[layer]
        first_slot = page * PAGE_TOKENS
        if isinstance(store, PlainStore):
            keys, values = self.kv_cache.shapes[layer].decode(rows)
            store.keys[:, first_slot : first_slot + PAGE_TOKENS] = keys
            store.values[:, first_slot : first_slot + PAGE_TOKENS] = values
        else:
            store.write(range(first_slot, first_slot + PAGE_TOKENS), rows)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    """Return a contiguous tensor's bytes, which are its own if it is on the CPU."""
    return tensor.cpu().view(-1).view(torch.uint8).numpy().data
