"""Reads experts from disk into their slots, several parts at a time and in the order asked for."""

import itertools
import queue
import random
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from outsize.checkpoint.async_reads import AsyncReads, DirectRead
from outsize.checkpoint.expert_layer import MIN_DIRECT_BYTES, ExpertLayer, FileRange
from outsize.checkpoint.weight_files import ALIGNMENT, WeightFiles
from outsize.memory.experts.cache import ExpertCache
from outsize.utils.integers import round_up

_NUM_READERS = 6
_MAX_ASYNC_READS = 128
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

    Direct reads go to the kernel's own queue where there is one, and all others to a few threads.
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
        self._lock = threading.Lock()
        self._tags = itertools.count()
        self._random = random.Random(0)
        self.is_warm = False
        """Whether the experts were in the page cache when `probe_page_cache` last looked."""
        self._open()

    def _open(self) -> None:
        self._workers = ThreadPoolExecutor(_NUM_READERS, "outsize-experts")
        self._finished = queue.SimpleQueue[ExpertRead]()
        may_read_directly = self._cache.has_slots and self._cache.is_padded
        self._async_reads = AsyncReads.open(_MAX_ASYNC_READS) if may_read_directly else None
        self._in_kernel: dict[int, tuple[ExpertRead, int, FileRange]] = {}
        """The read and the part that each request to the kernel is for, by its tag."""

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

    def start(self, layer: int, experts: Sequence[int]) -> list[ExpertRead]:
        """Begin to read experts that have been given slots."""
        reads = []
        requests = []
        for expert in experts:
            read = ExpertRead(layer, expert, [0] * self._layers[layer].num_parts(expert))
            reads.append(read)
            if direct_reads := self._as_direct_reads(read):
                requests += direct_reads
                continue
            for part in range(len(read.addresses)):
                self._workers.submit(self._read_part, read, part)
        if self._async_reads and requests:
            for refused in requests[self._async_reads.submit(requests) :]:
                read, part, _ = self._in_kernel.pop(refused.tag)
                self._workers.submit(self._read_part, read, part)
        return reads

    def _as_direct_reads(self, read: ExpertRead) -> list[DirectRead] | None:
        """Return the requests with which the kernel can read an expert, if it can."""
        layer = self._layers[read.layer]
        if not self._async_reads or not self._reads_directly(min(layer.part_bytes)):
            return None
        ranges = layer.file_ranges(read.expert)
        if ranges is None:
            return None
        rooms = self._cache.room_addresses(read.layer, read.expert)
        requests = []
        for part, stored in enumerate(ranges):
            tag = next(self._tags)
            self._in_kernel[tag] = (read, part, stored)
            lead_bytes = stored.offset % ALIGNMENT
            read.addresses[part] = rooms[part] + lead_bytes
            num_bytes = round_up(lead_bytes + stored.num_bytes, ALIGNMENT)
            # The kernel refuses the lack of a descriptor, and a thread then reads the part.
            descriptor = self._files[stored.file].direct_descriptor or -1
            offset = stored.offset - lead_bytes
            requests.append(DirectRead(tag, descriptor, offset, num_bytes, rooms[part]))
        read.is_started = True
        return requests

    def cancel(self, read: ExpertRead) -> bool:
        """Drop a read unless it has begun. Return whether it was dropped."""
        with self._lock:
            read.is_cancelled = not read.is_started
        return read.is_cancelled

    def take_finished(self, *, wait: bool) -> list[ExpertRead]:
        """Return the reads that have ended since the last call. With `wait`, at least one."""
        self._collect_from_kernel(wait=False)
        while wait and self._finished.empty() and self._in_kernel:
            self._collect_from_kernel(wait=True)
        finished = [self._finished.get()] if wait else []
        while not self._finished.empty():
            finished.append(self._finished.get())
        return finished

    def _collect_from_kernel(self, *, wait: bool) -> None:
        if not self._async_reads or not self._in_kernel:
            return
        for tag, num_bytes in self._async_reads.take_finished(wait=wait):
            read, part, stored = self._in_kernel.pop(tag)
            if num_bytes < stored.offset % ALIGNMENT + stored.num_bytes:
                self._workers.submit(self._read_part, read, part)  # It will name what is wrong.
                continue
            self._count_bytes(stored.num_bytes)
            self._finish_part(read)

    def abandon_all(self) -> None:
        """Drop the reads that have not begun, wait for the others, and forget them all."""
        self.close()
        self._open()

    def close(self) -> None:
        """Stop the threads, and wait for the kernel."""
        self._workers.shutdown(cancel_futures=True)
        async_reads, self._async_reads = self._async_reads, None
        if async_reads:
            async_reads.close()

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
        self._finish_part(read)

    def _finish_part(self, read: ExpertRead) -> None:
        with self._lock:
            read.num_parts_left -= 1
            if not read.num_parts_left:
                self._finished.put(read)
