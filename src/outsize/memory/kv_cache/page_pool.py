"""Which pages of the KV cache belong to which sequence. A page holds the same tokens in every layer of one window."""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from outsize.planner.kv import PAGE_SHIFT, PAGE_TOKENS, pages_for
from outsize.planner.plan import KVPoolSpec

DROPPED = -1
Window = int | None


@dataclass(eq=False)
class SequenceCache:
    """What the model keeps of a sequence: pages on the packed path, and its own cache on the general one."""

    pages: dict[Window, list[int]] = field(default_factory=dict)
    cache: Any = None
    kept_tokens: int | None = None
    """With eviction, the most that a layer with no window keeps."""

    def num_slots(self, window: Window, num_tokens: int) -> int:
        return (
            min(num_tokens, self.kept_tokens) if self.kept_tokens and window is None else num_tokens
        )


class _Pages:
    """Low pages go first, so a lone sequence lies in one piece."""

    def __init__(self, count: int) -> None:
        self.free, self.users = list(range(count)), [0] * count

    def grow(self, pages: list[int], count: int) -> None:
        while len(pages) < count:
            pages.append(heapq.heappop(self.free))
            self.users[pages[-1]] = 1

    def count_users(self, pages: list[int], change: int) -> None:
        for page in pages:
            if page != DROPPED:
                self.users[page] += change
                if not self.users[page]:
                    heapq.heappush(self.free, page)


class PagePool:
    """A sequence gets all its pages before it starts, so it can always finish.

    Only a pool that `drops` hands them out pass by pass, and the plan made it large enough for a whole batch.
    """

    def __init__(self, pools: Mapping[Window, KVPoolSpec]) -> None:
        self._pools = pools
        self._pages = {window: _Pages(pool.num_pages) for window, pool in pools.items()}

    def holds_prefix(self, seq_cache: SequenceCache, num_tokens: int) -> bool:
        """Whether every page that the token after these could see is still there."""
        firsts = {
            window: _first_seen_page(window, num_tokens // PAGE_TOKENS * PAGE_TOKENS)
            for window in seq_cache.pages
        }
        return not any(
            DROPPED in pages[firsts[window] :] for window, pages in seq_cache.pages.items()
        )

    def share(self, donor: SequenceCache, seq_cache: SequenceCache, num_tokens: int) -> None:
        """Starts `seq_cache` on the donor's first pages. Only one of the two may go on to write in the last."""
        for window, pages in donor.pages.items():
            seq_cache.pages[window] = pages[: pages_for(num_tokens)]
            self._pages[window].count_users(seq_cache.pages[window], +1)

    def make_private(self, seq_cache: SequenceCache, num_tokens: int) -> int:
        """Gives up a part-filled last page if another sequence has it too. Returns the tokens that are left."""
        shared = (
            self._pages[window].users[pages[-1]] > 1 for window, pages in seq_cache.pages.items()
        )
        if num_tokens % PAGE_TOKENS and any(shared):
            for window, pages in seq_cache.pages.items():
                self._pages[window].count_users([pages.pop()], -1)
            return num_tokens // PAGE_TOKENS * PAGE_TOKENS
        return num_tokens

    def reserve(self, seq_cache: SequenceCache, num_tokens: int) -> bool:
        """Takes the pages for a sequence of this length, unless there are too few."""
        counts = {
            w: pages_for(seq_cache.num_slots(w, num_tokens))
            for w, pool in self._pools.items()
            if not pool.drops
        }
        if any(
            n - len(seq_cache.pages.get(window, ())) > len(self._pages[window].free)
            for window, n in counts.items()
        ):
            return False
        for window, count in counts.items():
            self._pages[window].grow(seq_cache.pages.setdefault(window, []), count)
        return True

    def extend(self, seq_cache: SequenceCache, num_tokens: int) -> None:
        for window, pool in self._pools.items():
            if pool.drops:
                self._pages[window].grow(
                    seq_cache.pages.setdefault(window, []), pages_for(num_tokens)
                )

    def drop_unseen(self, seq_cache: SequenceCache, position: int) -> None:
        """Frees the pages that no token from `position` on can see."""
        for window, pages in seq_cache.pages.items():
            if self._pools[window].drops:
                count = _first_seen_page(window, position)
                self._pages[window].count_users(pages[:count], -1)
                pages[:count] = [DROPPED] * count

    def release(self, seq_cache: SequenceCache) -> None:
        while seq_cache.pages:
            window, pages = seq_cache.pages.popitem()
            self._pages[window].count_users(pages, -1)


def _first_seen_page(window: Window, position: int) -> int:
    return max(0, position - window + 1) >> PAGE_SHIFT if window else 0
