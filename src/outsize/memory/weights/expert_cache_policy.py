"""Decides which experts stay in RAM, by counting how often each is chosen."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from outsize.checkpoint.stored_tensor import Extent

_STEPS_PER_REVIEW = 8
_COUNT_DECAY = 0.95  # from one review to the next
# A smaller lead of a streamed slab over a resident one is put down to chance.
_MIN_LEAD_RATIO = 2
_MIN_LEAD_CHOICES = 2


class ExpertCachePolicy:
    """Pairs the busiest streamed slabs with the idlest resident ones, which they may replace.

    It holds no weights. `WeightStore.promote` makes the swap when the busy slab is next read.
    """

    def __init__(self, routed: Iterable[Extent]) -> None:
        self._counts = dict.fromkeys(routed, 0.0)
        self._num_steps = 0
        self._in_use: Collection[Extent] = ()
        self._victims: dict[Extent, Extent] = {}
        """For a streamed slab, the resident one that it is to replace."""

    def record_choices(self, chosen: Sequence[Extent]) -> None:
        """Count the slabs of the experts that the running block has chosen."""
        self._in_use = chosen
        for slab in chosen:
            self._counts[slab] += 1

    def begin_step(self, resident: Collection[Extent]) -> None:
        """Count a forward step, and every few steps choose the swaps afresh."""
        self._num_steps += 1
        if self._num_steps % _STEPS_PER_REVIEW == 0:
            self._counts = {slab: count * _COUNT_DECAY for slab, count in self._counts.items()}
            self._victims = self._choose_victims(resident)

    def take_victim(self, slab: Extent) -> Extent | None:
        """Return the resident slab that `slab` is to replace, unless the running block needs it.

        Either way, the pair is forgotten.
        """
        victim = self._victims.pop(slab, None)
        if victim is None or victim in self._in_use:
            return None
        return victim

    def _choose_victims(self, resident: Collection[Extent]) -> dict[Extent, Extent]:
        # A slab can only take the memory of one of its own size.
        resident_by_size = defaultdict[int, list[Extent]](list)
        streamed_by_size = defaultdict[int, list[Extent]](list)
        for slab, _ in sorted(self._counts.items(), key=lambda item: item[1]):
            by_size = resident_by_size if slab in resident else streamed_by_size
            by_size[slab.num_bytes].append(slab)

        victims = {}
        for num_bytes, streamed in streamed_by_size.items():
            for busy, idle in zip(reversed(streamed), resident_by_size[num_bytes], strict=False):
                if self._counts[busy] > _MIN_LEAD_RATIO * self._counts[idle] + _MIN_LEAD_CHOICES:
                    victims[busy] = idle
        return victims
