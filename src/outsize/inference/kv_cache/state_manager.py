"""Manages the cache of a hybrid model in packed mode: its pages, and its recurrent states' slots.

A state cannot be cut short, so a prefix can be reused only from where a snapshot of it was taken.
Nothing is copied for that. A span names the slot that its states start from, and the slots that
they are left in on the way. Spans run in the order in which they are scheduled, so a slot is free
as soon as the last span that reads it has been scheduled.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from outsize.backend.kernels.recurrent import NO_SLOT
from outsize.inference.kv_cache.manager import CachedPrefix, length_if_continued, reusable_length
from outsize.inference.kv_cache.paged_manager import PagedCacheManager
from outsize.inference.kv_cache.prompt_cache import PromptCache
from outsize.inference.request import Request
from outsize.memory.kv_cache.page_pool import PageAllocator, PagePool, SequenceCache
from outsize.model.chunk import Span
from outsize.planner.kv import PAGE_TOKENS
from outsize.planner.plan import KVLayout
from outsize.utils.integers import round_down

# A chat's next prompt repeats this one up to about the tokens that open the assistant's turn.
_TURN_OPENING_TOKENS = 8
# A new chat often differs from a stored one only in a last message of up to this length.
_LAST_MESSAGE_TOKENS = 512


@dataclass
class _RunningStates:
    """The slots that a running request holds, besides its own."""

    source: int
    """Where its states are, after the tokens that have been scheduled."""
    length_in_memory: int
    """How many of its tokens another sequence had computed."""
    wanted_lengths: list[int] = field(default_factory=list)
    """The lengths at which to take snapshots, in rising order."""
    snapshots: dict[int, int] = field(default_factory=dict)
    """By length, the slots of snapshots that have been scheduled, but not computed yet."""
    checkpoints: dict[int, int] = field(default_factory=dict)
    """By length, the slots that hold its states after draft tokens."""
    length_before_drafts: int = 0


class StateCacheManager(PagedCacheManager):
    """Keeps finished requests and snapshots for as long as their slots and pages are not needed."""

    def __init__(
        self,
        pool: PagePool,
        layout: KVLayout,
        reuses_prefixes: bool,
        allocates_lazily: bool,
        prompt_cache: PromptCache | None,
    ) -> None:
        # A pool that drops pages behind a sliding window has none to spare for a snapshot.
        has_spare_pages = not any(spec.drops for spec in layout.pools.values())
        max_cached = layout.num_sequence_caches if has_spare_pages else 0
        super().__init__(pool, reuses_prefixes, max_cached, allocates_lazily, prompt_cache)
        self._keeps_snapshots = layout.snapshots and reuses_prefixes and has_spare_pages
        self._snapshots_turns = layout.snapshots_turns
        self._slots = PageAllocator(layout.num_sequence_caches)
        self._num_rollback_slots = layout.num_rollback_caches
        """How many free slots are set aside for draft tokens."""
        self._running: dict[SequenceCache, _RunningStates] = {}
        self._last_prompt: list[int] = []

    def start(self, request: Request, running: Sequence[Request]) -> bool:
        """Start a request, and choose the lengths at which it leaves snapshots."""
        if not super().start(request, running):
            return False
        states = self._running[request.seq_cache]
        if request.num_computed > states.length_in_memory:  # Its states came from disk.
            self._set_source(states, request.seq_cache.state_slot)
        states.wanted_lengths = self._snapshot_lengths(request, running)
        if self._prompt_cache:
            # A restored prompt runs its last tokens in a step of their own. The first run does the
            # same, so that both round alike and give the same answer.
            request.snapshot_at = max(states.wanted_lengths, default=None)
        self._last_prompt = list(request.token_ids)
        return True

    def _start_from_memory(self, request: Request, running: Sequence[Request]) -> bool:
        """Go on from the longest snapshot or finished request that starts the prompt."""
        usable = [each for each in self._cached if length_if_continued(request, each.token_ids)]
        usable.sort(key=lambda prefix: len(prefix.token_ids), reverse=True)
        num_reused = len(usable[0].token_ids) if usable else 0
        if self._longest_coming_snapshot(request, running) > num_reused:
            return False
        for prefix in usable:  # The shortest is the likeliest to serve others too.
            self._cached.remove(prefix)
            self._cached.append(prefix)

        seq_cache = request.seq_cache
        states = _RunningStates(NO_SLOT, num_reused)
        self._running[seq_cache] = states
        if usable:
            self._resume(usable[0], seq_cache)
        if not self._max_cached:
            self._keep_at_most(0)
        if seq_cache.state_slot == NO_SLOT:
            seq_cache.state_slot = self._take_slot()
        if seq_cache.state_slot == NO_SLOT or not self._reserve_first_pages(request):
            self.release(seq_cache)
            return False
        request.num_computed = num_reused
        return True

    def _resume(self, prefix: CachedPrefix, seq_cache: SequenceCache) -> None:
        """Start on a prefix. A finished request's last page is part filled, so it is taken over."""
        slot = prefix.seq_cache.state_slot
        self._pool.share(prefix.seq_cache, seq_cache, len(prefix.token_ids))
        self._set_source(self._running[seq_cache], slot)
        if not prefix.is_snapshot:
            self._slots.retain([slot])
            seq_cache.state_slot = slot
            self._cached.remove(prefix)
            self.release(prefix.seq_cache)

    def _longest_coming_snapshot(self, request: Request, running: Sequence[Request]) -> int:
        longest = 0
        for other in running:
            states = self._running[other.seq_cache]
            for length in (*states.wanted_lengths, *states.snapshots):
                longest = max(longest, length_if_continued(request, other.token_ids[:length]))
        return longest

    def _snapshot_lengths(self, request: Request, running: Sequence[Request]) -> list[int]:
        """Return where a prompt parts from the earlier ones, and where its last turn ends."""
        if not (self._keeps_snapshots or self._prompt_cache):
            return []
        num_reused = request.num_computed
        earlier = [self._last_prompt, *(other.token_ids for other in running)]
        earlier += [prefix.token_ids for prefix in self._cached]
        num_shared = max(reusable_length(request, token_ids) for token_ids in earlier)
        lengths = set()
        if self._prompt_cache:
            num_shared = max(num_shared, self._prompt_cache.stored_tokens(request))
            lengths.add(round_down(request.prompt_tokens - _LAST_MESSAGE_TOKENS, PAGE_TOKENS))
        # A chat's last turn always ends a little after its snapshot, which needs no second one.
        if not num_reused or num_shared >= num_reused + 2 * PAGE_TOKENS:
            lengths.add(round_down(num_shared, PAGE_TOKENS))
        if self._snapshots_turns or self._prompt_cache:
            lengths.add(round_down(request.prompt_tokens - _TURN_OPENING_TOKENS, PAGE_TOKENS))
        return sorted(length for length in lengths if length > num_reused)

    def _take_slot(self) -> int:
        """Return a slot, dropping cached prefixes to free one, or `NO_SLOT` if all are in use."""
        while len(self._slots.free_pages) <= self._num_rollback_slots:
            if not self._cached:
                return NO_SLOT
            self._keep_at_most(len(self._cached) - 1)
        return self._slots.take()

    def _set_source(self, states: _RunningStates, slot: int) -> None:
        self._slots.retain([slot])
        self._slots.release([states.source])
        states.source = slot

    def place_states(self, span: Span) -> Span:
        """Return the span with the slots that its states come from and go to."""
        states = self._running[span.seq_cache]
        own_slot = span.seq_cache.state_slot
        stop = span.positions.stop
        source = states.source
        self._set_source(states, NO_SLOT)

        targets: dict[int, int] = {}
        if states.checkpoints:
            targets = {states.length_before_drafts: own_slot, **states.checkpoints}
        while states.wanted_lengths and states.wanted_lengths[0] <= stop:
            length = states.wanted_lengths.pop(0)
            slot = NO_SLOT if states.checkpoints else self._take_slot()
            if slot != NO_SLOT:
                targets[length] = states.snapshots[length] = slot
        self._set_source(states, targets.setdefault(stop, own_slot))
        return replace(span, state_source=source, state_targets=tuple(targets.items()))

    def after_step(self, request: Request) -> None:
        """Offer the snapshots that the step has computed to other requests."""
        super().after_step(request)
        if request.snapshot_at == request.num_computed:
            request.snapshot_at = None
        snapshots = self._running[request.seq_cache].snapshots
        for length in [length for length in snapshots if length <= request.num_computed]:
            snapshot = SequenceCache(state_slot=snapshots.pop(length))
            if self._prompt_cache:
                self._prompt_cache.save_states(request, length, snapshot.state_slot)
            if not self._keeps_snapshots:
                self.release(snapshot)
                continue
            self._pool.share(request.seq_cache, snapshot, length)
            token_ids = request.token_ids[:length]
            self._cached.append(CachedPrefix(token_ids, snapshot, is_snapshot=True))

    def before_drafts(self, request: Request, num_tokens: int) -> bool:
        """Take slots for the states after the last draft token, and after the first few."""
        if not self._num_rollback_slots or not super().before_drafts(request, num_tokens):
            return False
        states = self._running[request.seq_cache]
        states.length_before_drafts = len(request.token_ids)
        first_lengths = range(len(request.token_ids) + 1, num_tokens)
        for length in [*first_lengths[: self._num_rollback_slots - 1], num_tokens]:
            states.checkpoints[length] = self._slots.take()
        self._num_rollback_slots -= len(states.checkpoints)
        return True

    def after_drafts(self, request: Request, num_valid: int, all_accepted: bool) -> int:
        """Go on from the last checkpoint that is valid. The next step runs the rest again."""
        seq_cache = request.seq_cache
        states = self._running[seq_cache]
        valid_lengths = [length for length in states.checkpoints if length <= num_valid]
        length = max(valid_lengths, default=states.length_before_drafts)
        if valid_lengths:
            slot = states.checkpoints[length]
            states.checkpoints[length] = seq_cache.state_slot
            seq_cache.state_slot = slot
        self._set_source(states, seq_cache.state_slot)
        self._release_checkpoints(states)
        return length

    def _release_checkpoints(self, states: _RunningStates) -> None:
        self._slots.release(list(states.checkpoints.values()))
        self._num_rollback_slots += len(states.checkpoints)
        states.checkpoints.clear()

    def finish(self, request: Request) -> None:
        """Keep the request's last states in its own slot, and give up its other slots."""
        seq_cache = request.seq_cache
        source = self._running[seq_cache].source
        if source != seq_cache.state_slot:  # It ended at a snapshot, which serves in its place.
            self.release(seq_cache)
            return
        self._stop_running(seq_cache)
        super().finish(request)

    def _stop_running(self, seq_cache: SequenceCache) -> None:
        if states := self._running.pop(seq_cache, None):
            self._release_checkpoints(states)
            self._slots.release([states.source, *states.snapshots.values()])

    def release(self, seq_cache: SequenceCache) -> None:
        """Return a sequence's pages and slots."""
        self._stop_running(seq_cache)
        self._slots.release([seq_cache.state_slot])
        seq_cache.state_slot = NO_SLOT
        super().release(seq_cache)
