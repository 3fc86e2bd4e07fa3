"""Reads experts from disk into their slots, several parts at a time and in the order asked for."""

import queue
import random
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from outsize.checkpoint.expert_layer import MIN_DIRECT_BYTES, ExpertLayer
from outsize.checkpoint.weight_files import WeightFiles
from outsize.memory.experts.cache import ExpertCache

_NUM_READERS = 6
_NUM_PROBES = 8
# A read that misses the page cache takes twice as long through it, and one that hits takes a third.
_MIN_WARM_SHARE = 0.6


@dataclass(eq=False)
class ExpertRead:
    """One expert on its way to a slot."""

    layer: int
    expert: int
    addresses: list[int]
    """Where each part has landed."""
    num_parts_left: int = field(init=False)
    is_started: bool = False
    is_cancelled: bool = False
    error: BaseException | None = None

    def __post_init__(self) -> None:
        self.num_parts_left = len(self.addresses)


class ExpertReader:
    """Fills the slots of a cache in RAM. One thread at a time may use it.

    `io` is "cached", "direct" or "auto". With "auto", reads bypass the page cache unless it has
    most of the experts already. `count_bytes` is told of all that is read after loading.
    """

    def __init__(
        self,
        layers: Sequence[ExpertLayer],
        cache: ExpertCache,
        files: WeightFiles,
        io: str,
        count_bytes: Callable[[int], None],
    ) -> None:
        self._layers = layers
        self._cache = cache
        self._files = files
        self._io = io
        self._count_bytes = count_bytes
        self._workers = ThreadPoolExecutor(_NUM_READERS, "outsize-experts")
        self._lock = threading.Lock()
        self._finished = queue.SimpleQueue[ExpertRead]()
        self._random = random.Random(0)
        self.is_warm = False
        """Whether the experts were in the page cache when `probe_page_cache` last looked."""

    def probe_page_cache(self) -> None:
        """Look for a few bytes of experts in the page cache, to choose how to read from now on."""
        if self._io == "direct":
            return
        num_hits = 0
        for _ in range(_NUM_PROBES):
            layer = self._random.choice(self._layers)
            extent = layer.part(self._random.randrange(layer.num_experts), 0).extent
            stored, _ = extent.reads[0]
            # Asking about a page brings it in, so the same one is not asked about again.
            offset = stored.offset + self._random.randrange(stored.num_bytes)
            num_hits += self._files[stored.file].is_cached(offset)
        self.is_warm = num_hits >= _MIN_WARM_SHARE * _NUM_PROBES

    def load(self, advance: Callable[[int], None]) -> None:
        """Read every expert that has a slot, and wait for them all."""
        for num_bytes in self._workers.map(self._load_layer, range(len(self._layers))):
            advance(num_bytes)

    def _load_layer(self, layer: int) -> int:
        stored = self._layers[layer]
        experts = self._cache.experts_with_slots(layer)
        for expert in experts:
            parts = range(stored.num_parts(expert))
            self._cache.put(layer, expert, [self._load_part(layer, expert, part) for part in parts])
        return len(experts) * sum(stored.part_bytes)

    def _load_part(self, layer: int, expert: int, part: int) -> int:
        extent = self._layers[layer].part(expert, part).extent
        room = self._cache.room(layer, expert, part)
        if self._reads_directly(extent.num_bytes):
            return self._files.fetch(extent, room, direct=True).data_ptr()
        self._files.read(extent, room)
        return room.data_ptr()

    def _reads_directly(self, num_bytes: int) -> bool:
        is_wanted = self._io == "direct" or (self._io == "auto" and not self.is_warm)
        return is_wanted and self._cache.is_padded and num_bytes >= MIN_DIRECT_BYTES

    def start(self, layer: int, expert: int) -> ExpertRead:
        """Queue the reads of an expert that has been given a slot."""
        num_parts = self._layers[layer].num_parts(expert)
        read = ExpertRead(layer, expert, [0] * num_parts)
        for part in range(num_parts):
            self._workers.submit(self._read_part, read, part)
        return read

    def cancel(self, read: ExpertRead) -> bool:
        """Drop a read unless it has begun. Return whether it was dropped."""
        with self._lock:
            read.is_cancelled = not read.is_started
        return read.is_cancelled

    def take_finished(self, *, wait: bool) -> list[ExpertRead]:
        """Return the reads that have ended since the last call. With `wait`, at least one."""
        finished = [self._finished.get()] if wait else []
        while not self._finished.empty():
            finished.append(self._finished.get())
        return finished

    def abandon_all(self) -> None:
        """Drop the reads that have not begun, wait for the others, and forget them all."""
        self.close()
        self._workers = ThreadPoolExecutor(_NUM_READERS, "outsize-experts")
        self.take_finished(wait=False)

    def close(self) -> None:
        """Stop the threads."""
        self._workers.shutdown(cancel_futures=True)

    def _read_part(self, read: ExpertRead, part: int) -> None:
        with self._lock:
            if read.is_cancelled:
                return
            read.is_started = True
        try:
            extent = self._layers[read.layer].part(read.expert, part).extent
            room = self._cache.room(read.layer, read.expert, part)
            data = self._files.fetch(extent, room, direct=self._reads_directly(extent.num_bytes))
            read.addresses[part] = data.data_ptr()
            self._count_bytes(len(data))
        except BaseException as error:  # The thread that waits for the expert raises it.
            read.error = error
        with self._lock:
            read.num_parts_left -= 1
            if not read.num_parts_left:
                self._finished.put(read)
