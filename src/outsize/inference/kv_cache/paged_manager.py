"""Manages the paged KV cache of packed mode."""

from collections.abc import Sequence

from outsize.inference.kv_cache.manager import WORTH_A_WAIT_TOKENS, KVCacheManager, reusable_length
from outsize.inference.kv_cache.prompt_cache import PromptCache
from outsize.inference.request import Request
from outsize.memory.kv_cache.page_pool import PagePool, SequenceCache
from outsize.planner.kv import PAGE_TOKENS
from outsize.utils.integers import round_down

_FIRST_ANSWER_TOKENS = 64  # A served request starts with pages for this many new tokens.


class PagedCacheManager(KVCacheManager):
    """Manages our paged cache, in which sequences with equal prefixes share whole pages.

    Unless it `allocates_lazily`, a request gets all its pages before it starts, so no work is
    ever done twice. A server allocates lazily, since clients ask for far more than they use.
    """

    def __init__(
        self,
        pool: PagePool,
        reuses_prefixes: bool,
        max_cached: int,
        allocates_lazily: bool,
        prompt_cache: PromptCache | None,
    ) -> None:
        super().__init__(reuses_prefixes, max_cached)
        self._pool = pool
        self._prompt_cache = prompt_cache
        self._allocates_lazily = allocates_lazily

    def start(self, request: Request, running: Sequence[Request]) -> bool:
        """Start from the longest prefix that is in memory or, if it is longer, on disk."""
        while self._start_from_memory(request, running):
            if not self._prompt_cache or self._prompt_cache.restore(request, self._pool):
                return True
            self.release(request.seq_cache)  # The next try stops short of the damaged entry.
        return False

    def _start_from_memory(self, request: Request, running: Sequence[Request]) -> bool:
        """Share the longest computed prefix with the request, and reserve its other pages."""
        if not self._reuses_prefixes:
            running = ()
        num_shared, donor = self._longest_prefix(request, running)
        if _longest_pending_prefix(request, running) >= num_shared + WORTH_A_WAIT_TOKENS:
            return False
        self._pool.share(donor, request.seq_cache, num_shared)
        self._drop_superseded(donor, num_shared)
        request.num_computed = self._pool.make_private(request.seq_cache, num_shared)
        has_room = self._reserve_first_pages(request)
        if not has_room:
            self._pool.release(request.seq_cache)
        return has_room

    def _reserve_first_pages(self, request: Request) -> bool:
        num_tokens = request.max_num_tokens
        if self._allocates_lazily:
            num_tokens = min(num_tokens, len(request.token_ids) + _FIRST_ANSWER_TOKENS)
        return self._reserve(request.seq_cache, num_tokens)

    def _longest_prefix(
        self, request: Request, running: Sequence[Request]
    ) -> tuple[int, SequenceCache]:
        """Return the most tokens of the request that another cache holds, and that cache."""
        offers = [(0, SequenceCache())]
        for other in running:  # Its last page is still being written, so only whole ones count.
            num_common = min(reusable_length(request, other.token_ids), other.num_computed)
            offers.append((round_down(num_common, PAGE_TOKENS), other.seq_cache))
        for cached in self._cached:
            offers.append((reusable_length(request, cached.token_ids), cached.seq_cache))
        intact = [
            (num_tokens, seq_cache)
            for num_tokens, seq_cache in offers
            if self._pool.holds_prefix(seq_cache, num_tokens)
        ]
        return max(intact, key=lambda offer: offer[0])

    def _drop_superseded(self, donor: SequenceCache, num_shared: int) -> None:
        """Drop the donor if the new request continues its whole prompt, as a next turn does."""
        if not self._max_cached:
            self._keep_at_most(0)
        for cached in self._cached:
            if cached.seq_cache is donor and num_shared >= cached.prompt_tokens:
                self._cached.remove(cached)
                self.release(donor)
                return

    def grow(self, request: Request) -> bool:
        """Reserve the page of the request's next token, if it has not been reserved."""
        return self._reserve_up_to(request, len(request.token_ids))

    def before_drafts(self, request: Request, num_tokens: int) -> bool:
        """Reserve the pages of the draft tokens, if they have not been reserved."""
        return self._reserve_up_to(request, num_tokens)

    def grow_to(self, request: Request, num_tokens: int) -> bool:
        """Reserve pages, and take those that a step would."""
        self.before_step(request, num_tokens)
        return self._reserve_up_to(request, num_tokens)

    def _reserve_up_to(self, request: Request, num_tokens: int) -> bool:
        return not self._allocates_lazily or self._reserve(request.seq_cache, num_tokens)

    def after_drafts(self, request: Request, num_valid: int, all_accepted: bool) -> int:
        """Keep every valid token. The keys of rejected ones are simply overwritten."""
        return num_valid

    def _reserve(self, seq_cache: SequenceCache, num_tokens: int) -> bool:
        """Reserve pages for `num_tokens`, dropping cached prefixes for as long as that helps."""
        while not self._pool.reserve(seq_cache, num_tokens):
            if not self._cached:
                return False
            self._keep_at_most(len(self._cached) - 1)
        return True

    def release(self, seq_cache: SequenceCache) -> None:
        """Return a sequence's pages to the pool."""
        self._pool.release(seq_cache)

    def before_step(self, request: Request, num_tokens: int) -> None:
        """Take the reserved pages that the step will write to."""
        self._pool.extend(request.seq_cache, num_tokens)

    def after_step(self, request: Request) -> None:
        """Save a prompt's new pages, and free those that sliding windows have passed."""
        if self._prompt_cache:
            self._prompt_cache.save_pages(request)
        self._pool.drop_unseen(request.seq_cache, request.num_computed)


def _longest_pending_prefix(request: Request, running: Sequence[Request]) -> int:
    """Return the longest prefix of the request that a running one has yet to finish computing."""
    longest = 0
    for other in running:
        num_common = reusable_length(request, other.token_ids)
        if other.num_computed < num_common:
            longest = max(longest, round_down(num_common, PAGE_TOKENS))
    return longest
