"""Counts how often each expert is chosen, so that the busiest can take the places of the idlest."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from outsize.checkpoint.stored_tensor import Extent

_REVIEW_PASSES = 8
_MEMORY = 0.95  # of the counts, from one review to the next
_LEAD = 2  # in choices, and as a ratio, that is taken for more than chance


class ExpertCachePolicy:
    def __init__(self, routed: Iterable[Extent]) -> None:
        self._counts, self._passes = dict.fromkeys(routed, 0.0), 0
        self._in_use: Collection[Extent] = ()
        self._rivals: dict[Extent, Extent] = {}

    def count(self, chosen: Sequence[Extent]) -> None:
        self._in_use = chosen
        for slab in chosen:
            self._counts[slab] += 1

    def begin_pass(self, resident: Collection[Extent]) -> None:
        """Now and then, it pairs the busiest streamed slabs with the idlest resident ones of their size."""
        self._passes += 1
        if self._passes % _REVIEW_PASSES:
            return
        counts = self._counts = {slab: count * _MEMORY for slab, count in self._counts.items()}
        by_size: dict[int, tuple[list[Extent], list[Extent]]] = defaultdict(lambda: ([], []))
        for slab, _ in sorted(counts.items(), key=lambda item: item[1]):
            by_size[slab.num_bytes][slab in resident].append(slab)
        pairs = (
            pair
            for far, near in by_size.values()
            for pair in zip(reversed(far), near, strict=False)
        )
        self._rivals = {
            busy: idle for busy, idle in pairs if counts[busy] > _LEAD * counts[idle] + _LEAD
        }

    def displaced_by(self, slab: Extent) -> Extent | None:
        """The resident slab whose place this one has earned."""
        rival = self._rivals.pop(slab, None)
        return None if rival is None or rival in self._in_use else rival
