"""Keeps a model's experts in the tiers that the plan gave them, and fetches the chosen ones."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from outsize.backend.device.base import Accelerator
from outsize.backend.device.host import HostBuffer, IdleThreads
from outsize.checkpoint.expert_layer import ExpertLayer
from outsize.checkpoint.random_weights import RandomFiles
from outsize.checkpoint.stored_tensor import files_of
from outsize.memory.experts import history
from outsize.memory.experts.cache import ExpertCache
from outsize.memory.experts.pipeline import ExpertPipeline, Guess
from outsize.memory.experts.promotion import ExpertPromoter
from outsize.memory.experts.reader import ExpertReader
from outsize.memory.weights.weight_store import WeightStore
from outsize.planner.experts import held_bytes, pool_bytes
from outsize.planner.plan import ExecutionLayout
from outsize.utils.reporter import Advance

# When a step has missed so large a share of its experts, the next will mostly wait for the disk.
_MIN_WAITING_MISS_SHARE = 0.15


class ExpertCounts(NamedTuple):
    """How often a chunk has needed an expert, and how often that one had to be read from disk."""

    num_needed: int = 0
    num_missed: int = 0

    def since(self, earlier: "ExpertCounts") -> "ExpertCounts":
        """Return what has been counted after `earlier`."""
        return ExpertCounts(
            self.num_needed - earlier.num_needed, self.num_missed - earlier.num_missed
        )


class ExpertStore:
    """Allocates, once, the caches of experts in RAM and in any GPU's VRAM.

    If the budget leaves RAM no cache, a missed expert streams through `weight_store`'s ring.
    """

    def __init__(
        self,
        layers: Sequence[ExpertLayer],
        layout: ExecutionLayout,
        weight_store: WeightStore,
        gpu: Accelerator | None,
    ) -> None:
        self.layers = layers
        self._num_needed = 0
        self._num_streamed = 0
        self._counts_before_step = ExpertCounts()
        self._idle_threads = IdleThreads()
        self._weight_store = weight_store
        self._gpu = gpu
        self._layout = layout
        self._ram_arena = HostBuffer(pool_bytes(layout.ram_experts))
        self.ram = ExpertCache(layers, layout.ram_experts, self._ram_arena.tensor)
        self.nearest = self.ram
        """The cache beside the processor: that in VRAM, if there is a GPU."""
        if gpu:
            gpu.pin(self._ram_arena.tensor, in_pieces=True)
            vram = gpu.allocate(pool_bytes(layout.vram_experts))
            self.nearest = ExpertCache(layers, layout.vram_experts, vram)
        self._promoter = None
        if gpu and self.nearest.has_slots:
            self._promoter = ExpertPromoter(layers, self.ram, self.nearest, gpu)
        files = weight_store.files
        self._reader = ExpertReader(layers, self.ram, files, layout.io, self._count_bytes)
        self._pipeline = ExpertPipeline(self.ram, self._reader)
        has_history = layers and not isinstance(files, RandomFiles) and not self.nearest.is_complete
        self._history_path = history.history_path(layers) if has_history else None

    def _count_bytes(self, num_bytes: int) -> None:
        self._weight_store.disk.add_bytes_read(num_bytes)

    @property
    def counts(self) -> ExpertCounts:
        """The counts since loading. A layer whose experts are all resident may count nothing."""
        return ExpertCounts(self._num_needed, self._num_streamed + self._pipeline.num_missed)

    @property
    def reads_disk(self) -> bool:
        """Whether any expert may have to be read during a forward step."""
        return bool(self.layers) and not (self.ram.is_complete or self.nearest.is_complete)

    @property
    def uses_ring(self) -> bool:
        """Whether missed experts stream through the prefetch ring, for lack of a cache in RAM."""
        return self.reads_disk and not self.ram.has_slots

    @property
    def is_warm(self) -> bool:
        """Whether the experts were in the page cache when this forward step began."""
        return self._reader.is_warm

    @property
    def loaded_bytes(self) -> int:
        """About how much `load` reads."""
        shapes = [layer.shape() for layer in self.layers]
        return held_bytes(shapes, (*self._layout.ram_experts, *self._layout.vram_experts))

    def load(self, advance: Advance) -> None:
        """Fill the caches, with the experts that earlier runs used most if any are known."""
        if self.reads_disk:
            self._stop_reading_ahead()
            self._reader.probe_page_cache()
        if self._history_path:
            history.load_history(self._history_path, self.nearest.policy.averages)
        in_vram = None
        if self._gpu:
            self._load_vram(advance)
            in_vram = self.nearest.policy.slots >= 0
            self.ram.policy.averages[:] = self.nearest.policy.averages
        self.ram.policy.fill(skipped=in_vram)
        self._reader.load(advance)

    def _stop_reading_ahead(self) -> None:
        for path in files_of(tensor for layer in self.layers for tensor in layer.stacks.values()):
            self._weight_store.files[path].stop_reading_ahead()

    def _load_vram(self, advance: Advance) -> None:
        cache = self.nearest
        cache.policy.fill()
        for index, layer in enumerate(self.layers):
            for expert in cache.experts_with_slots(index):
                rooms = []
                for part, (_, extent) in enumerate(layer.parts(expert)):
                    rooms.append(cache.room(index, expert, part))
                    self._weight_store.load_to_gpu(extent, rooms[-1])
                cache.put(index, expert, [room.data_ptr() for room in rooms])
                advance(sum(layer.part_bytes))

    def begin_step(self, num_chunks: int) -> None:
        """Get ready for a forward step, in which so many chunks will go through each layer."""
        if self.reads_disk:
            self._reader.probe_page_cache()
            last_step = self.counts.since(self._counts_before_step)
            self._counts_before_step = self.counts
            waits_for_disk = last_step.num_missed > _MIN_WAITING_MISS_SHARE * last_step.num_needed
            self._idle_threads.let_sleep(waits_for_disk and not self._gpu)
        for cache in (self.ram, self.nearest):
            most_experts = max((layer.num_experts for layer in self.layers), default=0)
            cache.policy.keeps_running_layer = (
                num_chunks > 1 and cache.min_pool_slots >= most_experts
            )

    def fetch(
        self, layer: int, counts: NDArray[np.int64], num_tokens: int, guess: Guess | None = None
    ) -> Iterator[list[int]]:
        """Yield the experts that any token chose, some at a time, as they can be multiplied by.

        Each lot is in `nearest`, or else in `ram`, or else next in the prefetch ring. It stays
        there until the next lot is asked for. With a GPU, the first lot is those in VRAM, if any.

        Args:
            layer: Which of `layers`.
            counts: How many tokens chose each of its experts.
            num_tokens: How many tokens there are.
            guess: What names the next layer's likely experts, if anything can.
        """
        chosen: list[int] = np.flatnonzero(counts).tolist()
        self._num_needed += len(chosen)
        if not self.nearest.is_complete:
            self.nearest.policy.record(layer, counts, num_tokens)
        if self._gpu:
            in_vram = [expert for expert in chosen if self.nearest.holds(layer, expert)]
            yield in_vram
            chosen = [expert for expert in chosen if expert not in in_vram]
            others = np.zeros_like(counts)
            others[chosen] = counts[chosen]
            self.ram.policy.record(layer, others, num_tokens)
        if not chosen:
            return

        if self.uses_ring:
            self._num_streamed += len(chosen)
            stored = self.layers[layer]
            slabs = [slab for expert in chosen for _, slab in stored.slabs(expert)]
            self._weight_store.expect(slabs)
            yield chosen
        elif self._promoter:
            for ready in self._pipeline.fetch(layer, chosen, guess=None):
                if self._weight_store.cpu_multiplies:
                    with self._promoter.copying_the_busiest(layer, ready):
                        yield ready
                else:
                    yield from self._promoter.copy_in_lots(layer, ready)
        else:
            yield from self._pipeline.fetch(layer, chosen, guess)

    def operands(self, layer: int, expert: int) -> tuple[list[torch.Tensor], bool] | None:
        """Return the bytes of each part of a held expert, and whether only the CPU can use them."""
        for cache in (self.nearest, self.ram):
            if cache.holds(layer, expert):
                parts = range(self.layers[layer].num_parts(expert))
                return [
                    cache.data(layer, expert, each) for each in parts
                ], cache is not self.nearest
        return None

    def shed(self, num_bytes: int) -> int:
        """Give back about `num_bytes` of RAM by holding fewer experts. Return the bytes freed.

        Call it between forward steps, and only without a GPU.
        """
        self._pipeline.stop()
        self._stop_reading_ahead()
        return self.ram.shrink(num_bytes, self._ram_arena.give_back)

    def close(self) -> None:
        """Stop reading, and remember which experts were used."""
        self._reader.close()
        self._idle_threads.let_sleep(False)
        if self._history_path and self.counts.num_needed:
            history.save_history(self._history_path, self.nearest.policy.averages)
