"""Manages the caches of models that run on transformers' own cache classes."""

from collections.abc import Sequence

from outsize.inference.kv_cache.hf_cache_store import HFCacheStore
from outsize.inference.kv_cache.manager import (
    WORTH_A_WAIT_TOKENS,
    CachedPrefix,
    KVCacheManager,
    length_if_continued,
    reusable_length,
)
from outsize.inference.request import Request
from outsize.memory.kv_cache.page_pool import SequenceCache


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
        self._snapshot: CachedPrefix | None = None
        self._last_prompt: list[int] = []
        self._backup: SequenceCache | None = None
        self._backup_owner: Request | None = None

    def start(self, request: Request, running: Sequence[Request]) -> bool:
        """Continue a finished request's cache or a copy of the snapshot, whichever is longer."""

        def usable_length(prefix: CachedPrefix | None) -> int:
            return length_if_continued(request, prefix.token_ids) if prefix else 0

        cached = max(self._cached, key=usable_length, default=None)
        from_cached = usable_length(cached)
        from_snapshot = usable_length(self._snapshot)
        request.num_computed = max(from_cached, from_snapshot)
        for other in running:
            coming_snapshot = other.token_ids[: other.snapshot_at or 0]
            if length_if_continued(request, coming_snapshot) > request.num_computed:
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

        num_common = reusable_length(request, self._last_prompt)
        self._last_prompt = list(request.token_ids)
        if self._takes_snapshots and num_common >= request.num_computed + WORTH_A_WAIT_TOKENS:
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
        self._snapshot = CachedPrefix(token_ids, self._store.copy(request.seq_cache))
        request.snapshot_at = None

    def release(self, seq_cache: SequenceCache) -> None:
        """Free a cache on every rank."""
        self._store.release(seq_cache)
