"""Gives each request its cache, starting from a prefix that another has computed if it can."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from outsize.inference.hf_cache_store import HFCacheStore
from outsize.inference.model_runner import ModelRunner
from outsize.inference.request import Request
from outsize.memory.kv_cache.page_pool import PagePool, SequenceCache
from outsize.model.compatibility import ExecutionMode
from outsize.options import Options
from outsize.planner.kv import PAGE_TOKENS
from outsize.planner.plan import Plan
from outsize.utils.integers import round_down

_WORTH_A_WAIT_TOKENS = 32  # A shared prefix this long is worth waiting for, or a snapshot.
_FIRST_ANSWER_TOKENS = 64  # A served request starts with pages for this many new tokens.


class _CachedPrefix(NamedTuple):
    """A cache that no running request owns, and the tokens that it holds."""

    token_ids: list[int]
    seq_cache: SequenceCache
    prompt_tokens: int = 0


def common_length(first: list[int], second: list[int], most: int) -> int:
    """Return the length of the common prefix of two sequences, up to `most`."""
    most = min(len(first), len(second), most)
    if first[:most] == second[:most]:
        return most
    return next(index for index in range(most) if first[index] != second[index])


class KVCacheManager(ABC):
    """Allocates caches, and keeps those of finished requests for their chats' next turns.

    Up to `max_cached` are kept for as long as their memory is not needed. With 0, the last one is
    kept until the next request starts.
    """

    def __init__(self, reuses_prefixes: bool, max_cached: int) -> None:
        self._reuses_prefixes = reuses_prefixes
        self._max_cached = max_cached
        self._cached: list[_CachedPrefix] = []  # The first is the next to be dropped.

    @abstractmethod
    def start(self, request: Request, running: Sequence[Request]) -> bool:
        """Set a request's `seq_cache` and `num_computed`.

        Return False if it has to wait, for memory or for a prefix that another is computing.
        """

    @abstractmethod
    def release(self, seq_cache: SequenceCache) -> None:
        """Free a cache."""

    def grow(self, request: Request) -> bool:
        """Make room for a request's next token. Return False if there is none."""
        return True

    def before_step(self, request: Request, num_tokens: int) -> None:  # noqa: B027
        """Prepare for a forward step after which the cache will hold `num_tokens`."""

    def after_step(self, request: Request) -> None:  # noqa: B027
        """Tidy up after a forward step, once `num_computed` is up to date."""

    @abstractmethod
    def before_drafts(self, request: Request, num_tokens: int) -> bool:
        """Prepare to cache `num_tokens`, the last of them drafts. Return False if it cannot."""

    @abstractmethod
    def after_drafts(self, request: Request, num_valid: int, all_accepted: bool) -> int:
        """Drop rejected drafts, and return how many of the `num_valid` tokens stay computed."""

    def restart(self, request: Request) -> None:
        """Empty a running request's cache, so that all its tokens are computed again."""
        self.release(request.seq_cache)
        request.num_computed = 0
        has_started = self.start(request, [])
        assert has_started, "it takes the memory that it gave back"

    def finish(self, request: Request) -> None:
        """Keep a finished request's cache for reuse, or free it."""
        self._keep_at_most(max(0, self._max_cached - 1))
        if self._reuses_prefixes and request.num_computed and not request.error:
            token_ids = request.token_ids[: request.num_computed]
            self._cached.append(_CachedPrefix(token_ids, request.seq_cache, request.prompt_tokens))
        else:
            self.release(request.seq_cache)

    def _keep_at_most(self, count: int) -> None:
        while len(self._cached) > count:
            self.release(self._cached.pop(0).seq_cache)


class PagedCacheManager(KVCacheManager):
    """Manages our paged cache, in which sequences with equal prefixes share whole pages.

    Unless it `allocates_lazily`, a request gets all its pages before it starts, so no work is
    ever done twice. A server allocates lazily, since clients ask for far more than they use.
    """

    def __init__(
        self, pool: PagePool, reuses_prefixes: bool, max_cached: int, allocates_lazily: bool
    ) -> None:
        super().__init__(reuses_prefixes, max_cached)
        self._pool = pool
        self._allocates_lazily = allocates_lazily

    def start(self, request: Request, running: Sequence[Request]) -> bool:
        """Share the longest computed prefix with the request, and reserve its other pages."""
        if not self._reuses_prefixes:
            running = ()
        num_shared, donor = self._longest_prefix(request, running)
        if _longest_pending_prefix(request, running) >= num_shared + _WORTH_A_WAIT_TOKENS:
            return False
        self._pool.share(donor, request.seq_cache, num_shared)
        self._drop_superseded(donor, num_shared)
        request.num_computed = self._pool.make_private(request.seq_cache, num_shared)

        num_tokens = request.max_num_tokens
        if self._allocates_lazily:
            num_tokens = min(num_tokens, len(request.token_ids) + _FIRST_ANSWER_TOKENS)
        has_room = self._reserve(request.seq_cache, num_tokens)
        if not has_room:
            self._pool.release(request.seq_cache)
        return has_room

    def _longest_prefix(
        self, request: Request, running: Sequence[Request]
    ) -> tuple[int, SequenceCache]:
        """Return the most tokens of the request that another cache holds, and that cache."""
        offers = [(0, SequenceCache())]
        for other in running:  # Its last page is still being written, so only whole ones count.
            num_common = min(_reusable_length(request, other.token_ids), other.num_computed)
            offers.append((round_down(num_common, PAGE_TOKENS), other.seq_cache))
        for cached in self._cached:
            offers.append((_reusable_length(request, cached.token_ids), cached.seq_cache))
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
        return self.before_drafts(request, len(request.token_ids))

    def before_drafts(self, request: Request, num_tokens: int) -> bool:
        """Reserve the pages of the draft tokens, if they have not been reserved."""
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
        """Free the pages that sliding windows have passed."""
        self._pool.drop_unseen(request.seq_cache, request.num_computed)


class HFCacheManager(KVCacheManager):
    """Manages transformers' caches, which cannot be cut short.

    A cache is reusable only by a prompt that continues all of it. So a snapshot is taken where a
    prompt parts from the one before, and a backup before draft tokens are run.
    """

    def __init__(
        self, store: HFCacheStore, reuses_prefixes: bool, max_cached: int, takes_snapshots: bool
    ) -> None:
        super().__init__(reuses_prefixes, max_cached)
        self._store = store
        self._takes_snapshots = takes_snapshots and reuses_prefixes
        self._snapshot: _CachedPrefix | None = None
        self._last_prompt: list[int] = []
        self._backup: SequenceCache | None = None
        self._backup_owner: Request | None = None

    def start(self, request: Request, running: Sequence[Request]) -> bool:
        """Continue a finished request's cache or a copy of the snapshot, whichever is longer."""

        def usable_length(prefix: _CachedPrefix | None) -> int:
            return _length_if_continued(request, prefix.token_ids) if prefix else 0

        cached = max(self._cached, key=usable_length, default=None)
        from_cached = usable_length(cached)
        from_snapshot = usable_length(self._snapshot)
        request.num_computed = max(from_cached, from_snapshot)
        for other in running:
            coming_snapshot = other.token_ids[: other.snapshot_at or 0]
            if _length_if_continued(request, coming_snapshot) > request.num_computed:
                return False

        if cached and from_cached and from_cached >= from_snapshot:
            self._cached.remove(cached)
            request.seq_cache = cached.seq_cache
        else:
            # Each cache that is kept takes the memory of a running sequence.
            self._keep_at_most(max(0, self._max_cached - len(running) - 1))
            if self._snapshot and from_snapshot:
                request.seq_cache = self._store.copy(self._snapshot.seq_cache)
            else:
                request.seq_cache = self._store.new()

        num_common = _reusable_length(request, self._last_prompt)
        self._last_prompt = list(request.token_ids)
        if self._takes_snapshots and num_common >= request.num_computed + _WORTH_A_WAIT_TOKENS:
            request.snapshot_at = num_common
        return True

    def before_drafts(self, request: Request, num_tokens: int) -> bool:
        """Back the cache up. The plan has memory for one backup."""
        if self._backup:  # The step in another pipeline stage is using it.
            return False
        self._backup = self._store.copy(request.seq_cache)
        self._backup_owner = request
        return True

    def after_drafts(self, request: Request, num_valid: int, all_accepted: bool) -> int:
        """After a rejection, go back to the backup. The next step reruns the accepted tokens."""
        assert self._backup
        if not all_accepted:
            request.seq_cache, self._backup = self._backup, request.seq_cache
        self._drop_backup()
        return num_valid if all_accepted else request.num_computed

    def _drop_backup(self) -> None:
        if self._backup:
            self.release(self._backup)
        self._backup = None
        self._backup_owner = None

    def finish(self, request: Request) -> None:
        """Also drop the request's backup, which remains if its step failed."""
        if request is self._backup_owner:
            self._drop_backup()
        super().finish(request)

    def after_step(self, request: Request) -> None:
        """Take a snapshot, if the request has reached the length for one."""
        if request.snapshot_at != request.num_computed:
            return
        if self._snapshot:
            self.release(self._snapshot.seq_cache)
        token_ids = request.token_ids[: request.num_computed]
        self._snapshot = _CachedPrefix(token_ids, self._store.copy(request.seq_cache))
        request.snapshot_at = None

    def release(self, seq_cache: SequenceCache) -> None:
        """Free a cache on every rank."""
        self._store.release(seq_cache)


def make_cache_manager(runner: ModelRunner, plan: Plan, options: Options) -> KVCacheManager:
    """Return the manager for the kind of cache that `runner` has."""
    model = runner.inference_model
    layout = plan.layout
    # With dynamic RoPE or eviction, a token's keys depend on the rest of its sequence.
    is_repeatable = not (model.depends_on_length or options.evicts)
    reuses_prefixes = is_repeatable and model.mode is not ExecutionMode.UNCHUNKED
    # A pool that drops pages behind a sliding window has none to spare for finished chats.
    has_spare_pages = not any(pool.drops for pool in layout.kv.pools.values())
    max_cached = plan.batch if layout.is_served and has_spare_pages else 0
    if runner.hf_caches:
        return HFCacheManager(runner.hf_caches, reuses_prefixes, max_cached, layout.kv.snapshots)
    return PagedCacheManager(
        PagePool(layout.kv.pools),
        reuses_prefixes,
        max_cached,
        allocates_lazily=layout.is_served and is_repeatable,
    )


def _reusable_length(request: Request, token_ids: list[int]) -> int:
    """Return how many of `token_ids` start the request, short of those that must give logits."""
    return common_length(token_ids, request.token_ids, request.first_logit)


def _length_if_continued(request: Request, prefix: list[int]) -> int:
    return len(prefix) if _reusable_length(request, prefix) == len(prefix) else 0


def _longest_pending_prefix(request: Request, running: Sequence[Request]) -> int:
    """Return the longest prefix of the request that a running one has yet to finish computing."""
    longest = 0
    for other in running:
        num_common = _reusable_length(request, other.token_ids)
        if other.num_computed < num_common:
            longest = max(longest, round_down(num_common, PAGE_TOKENS))
    return longest
