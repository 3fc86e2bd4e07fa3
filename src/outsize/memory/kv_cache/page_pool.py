"""Keeps track of which pages of the KV cache belong to which sequence.

Layers with the same attention window share a pool, and a page holds the same tokens in each.
"""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from outsize.backend.kernels.recurrent import NO_SLOT
from outsize.planner.kv import PAGE_SHIFT, PAGE_TOKENS, pages_for
from outsize.planner.plan import KVPoolSpec
from outsize.utils.integers import round_down

DROPPED = NO_SLOT
"""Stands in a sequence's list for a page that has slid out of the window."""

Window = int | None
"""How many of the latest tokens a layer attends to, or None for all of them."""


@dataclass(eq=False)
class SequenceCache:
    """What the model keeps of one sequence."""

    pages: dict[Window, list[int]] = field(default_factory=dict)
    """In packed mode, its pages in each pool."""
    state_slot: int = NO_SLOT
    """In packed mode, its own slot for any recurrent states."""
    cache: Any = None
    """In the other execution modes, transformers' cache object."""
    kept_tokens: int | None = None
    """With eviction, the most that a layer with no window keeps."""

    def num_slots(self, window: Window, num_tokens: int) -> int:
        """Return how many slots of a pool the sequence uses when it has `num_tokens`."""
        if self.kept_tokens and window is None:
            return min(num_tokens, self.kept_tokens)
        return num_tokens


class PageAllocator:
    """The pages of one pool, or the slots of states.

    Low pages go first, so that a lone sequence lies in one piece.
    """

    def __init__(self, num_pages: int) -> None:
        self.free_pages = list(range(num_pages))  # a heap
        self.ref_counts = [0] * num_pages

    def grow(self, pages: list[int], num_pages: int) -> None:
        """Append free pages to `pages` until it has `num_pages`."""
        while len(pages) < num_pages:
            pages.append(self.take())

    def take(self) -> int:
        """Return a page that was free."""
        page = heapq.heappop(self.free_pages)
        self.ref_counts[page] = 1
        return page

    def retain(self, pages: list[int]) -> None:
        """Count one more sequence that has these pages."""
        for page in pages:
            if page != DROPPED:
                self.ref_counts[page] += 1

    def release(self, pages: list[int]) -> None:
        """Count one sequence fewer, and free the pages that none has left."""
        for page in pages:
            if page != DROPPED:
                self.ref_counts[page] -= 1
                if not self.ref_counts[page]:
                    heapq.heappush(self.free_pages, page)


class PagePool:
    """Hands out the pages of every pool.

    `reserve` gives a sequence its pages before it runs, so that it can always finish. Only a pool
    that drops old pages hands them out step by step, in `extend`, and the plan made that one large
    enough for a whole batch.
    """

    def __init__(self, pools: Mapping[Window, KVPoolSpec]) -> None:
        self._pools = pools
        self._allocators = {window: PageAllocator(pool.num_pages) for window, pool in pools.items()}

    def reserve(self, seq_cache: SequenceCache, num_tokens: int) -> bool:
        """Take the pages for a sequence of this length. If too few are free, return False."""
        needed_pages = {
            window: pages_for(seq_cache.num_slots(window, num_tokens))
            for window, pool in self._pools.items()
            if not pool.drops
        }
        for window, num_pages in needed_pages.items():
            num_missing = num_pages - len(seq_cache.pages.get(window, ()))
            if num_missing > len(self._allocators[window].free_pages):
                return False
        for window, num_pages in needed_pages.items():
            self._grow(seq_cache, window, num_pages)
        return True

    def extend(self, seq_cache: SequenceCache, num_tokens: int) -> None:
        """Take the pages up to this length from the pools that drop old pages."""
        for window, pool in self._pools.items():
            if pool.drops:
                self._grow(seq_cache, window, pages_for(num_tokens))

    def skip_to(self, seq_cache: SequenceCache, num_tokens: int) -> None:
        """Do as `extend`, but take only the pages that the token after so many can see."""
        self.drop_unseen(seq_cache, num_tokens)
        for window, pool in self._pools.items():
            if pool.drops:
                pages = seq_cache.pages.setdefault(window, [])
                pages += [DROPPED] * (first_visible_page(window, num_tokens) - len(pages))
        self.extend(seq_cache, num_tokens)

    def _grow(self, seq_cache: SequenceCache, window: Window, num_pages: int) -> None:
        self._allocators[window].grow(seq_cache.pages.setdefault(window, []), num_pages)

    def drop_unseen(self, seq_cache: SequenceCache, position: int) -> None:
        """Free the pages that no token from `position` on can see."""
        for window, pages in seq_cache.pages.items():
            if self._pools[window].drops:
                num_unseen = first_visible_page(window, position)
                self._allocators[window].release(pages[:num_unseen])
                pages[:num_unseen] = [DROPPED] * num_unseen

    def release(self, seq_cache: SequenceCache) -> None:
        """Give back all of a sequence's pages."""
        while seq_cache.pages:
            window, pages = seq_cache.pages.popitem()
            self._allocators[window].release(pages)

    def holds_prefix(self, seq_cache: SequenceCache, num_tokens: int) -> bool:
        """Return whether every page that the token after a prefix could see is still there."""
        position = round_down(num_tokens, PAGE_TOKENS)
        return not any(
            DROPPED in pages[first_visible_page(window, position) :]
            for window, pages in seq_cache.pages.items()
        )

    def share(self, donor: SequenceCache, seq_cache: SequenceCache, num_tokens: int) -> None:
        """Start `seq_cache` on the pages of the donor's first `num_tokens`.

        Only one of the two may go on to write in the last of those pages.
        """
        for window, pages in donor.pages.items():
            seq_cache.pages[window] = pages[: pages_for(num_tokens)]
            self._allocators[window].retain(seq_cache.pages[window])

    def make_private(self, seq_cache: SequenceCache, num_tokens: int) -> int:
        """Give up a part-filled last page if it is shared. Return how many tokens stay cached."""
        if num_tokens % PAGE_TOKENS == 0 or not self._shares_last_page(seq_cache):
            return num_tokens
        for window, pages in seq_cache.pages.items():
            self._allocators[window].release([pages.pop()])
        return round_down(num_tokens, PAGE_TOKENS)

    def _shares_last_page(self, seq_cache: SequenceCache) -> bool:
        return any(
            self._allocators[window].ref_counts[pages[-1]] > 1
            for window, pages in seq_cache.pages.items()
        )


def first_visible_page(window: Window, position: int) -> int:
    """Return the index, within its sequence, of the first page that a token attends to."""
    if not window:
        return 0
    return max(0, position - window + 1) >> PAGE_SHIFT
