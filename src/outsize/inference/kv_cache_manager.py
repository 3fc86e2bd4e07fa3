"""Gives each request its history, starting from a prefix that another has computed where that is exact."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from outsize.inference.hf_cache_store import HFCacheStore
from outsize.inference.request import Request
from outsize.memory.kv_cache.page_pool import PagePool, SequenceCache
from outsize.planner.kv import PAGE_TOKENS

_WORTH_A_WAIT_TOKENS = 32
_FIRST_ANSWER_TOKENS = 64  # that a served request has pages for when it starts


class _Kept(NamedTuple):
    token_ids: list[int]
    seq_cache: SequenceCache
    prompt_tokens: int = 0


def common_length(first: list[int], second: list[int], most: int) -> int:
    most = min(len(first), len(second), most)
    return (
        most
        if first[:most] == second[:most]
        else next(i for i in range(most) if first[i] != second[i])
    )


class KVCacheManager(ABC):
    """The history of a request that has ended is kept for its chat's next turn.

    Up to `chats` are kept for as long as their memory is not needed. With none, the last is kept until the next start.
    """

    def __init__(self, may_reuse: bool, chats: int) -> None:
        self._may_reuse, self._chats = may_reuse, chats
        self._kept: list[_Kept] = []  # oldest first

    @abstractmethod
    def start(self, request: Request, running: Sequence[Request]) -> bool:
        """Sets its history and what that has `computed`, unless it has to wait for memory or for a prefix."""

    @abstractmethod
    def release(self, seq_cache: SequenceCache) -> None: ...

    def grow(self, request: Request) -> bool:
        """Whether it has the memory for its next token."""
        return True

    def before_pass(self, request: Request, num_tokens: int) -> None:  # noqa: B027
        """`num_tokens` is what it will have computed."""

    def after_pass(self, request: Request) -> None:  # noqa: B027
        """Called once `computed` is up to date."""

    @abstractmethod
    def before_guesses(self, request: Request, num_tokens: int) -> bool:
        """Whether it can cache so many tokens, of which the last are guesses."""

    @abstractmethod
    def after_guesses(self, request: Request, num_tokens: int, all_true: bool) -> int:
        """Given how many of its cached tokens are true, says how many stay computed."""

    def restart(self, request: Request) -> None:
        self.release(request.seq_cache)
        request.computed = 0
        started = self.start(request, [])
        assert started, "it takes what it gave back"

    def finish(self, request: Request) -> None:
        self._keep_at_most(max(0, self._chats - 1))
        if self._may_reuse and request.computed and not request.error:
            self._kept.append(
                _Kept(
                    request.token_ids[: request.computed], request.seq_cache, request.prompt_tokens
                )
            )
        else:
            self.release(request.seq_cache)

    def _keep_at_most(self, count: int) -> None:
        while len(self._kept) > count:
            self.release(self._kept.pop(0).seq_cache)


class PagedCacheManager(KVCacheManager):
    """Sequences with equal prefixes share whole pages. Unless they `grow`, they have all theirs from the start."""

    def __init__(self, pool: PagePool, may_reuse: bool, chats: int, grow: bool) -> None:
        super().__init__(may_reuse, chats)
        self._pool, self._grow = pool, grow

    def start(self, request: Request, running: Sequence[Request]) -> bool:
        pool, seq_cache, tokens = self._pool, request.seq_cache, request.token_ids
        offers, promised = [(0, SequenceCache())], 0
        for other in running if self._may_reuse else ():
            common = common_length(other.token_ids, tokens, request.first_logit)
            offers.append(
                (min(common, other.computed) // PAGE_TOKENS * PAGE_TOKENS, other.seq_cache)
            )
            promised = max(
                promised, common // PAGE_TOKENS * PAGE_TOKENS * (other.computed < common)
            )
        offers += [
            (common_length(kept.token_ids, tokens, request.first_logit), kept.seq_cache)
            for kept in self._kept
        ]
        shared, donor = max(
            (o for o in offers if pool.holds_prefix(o[1], o[0])), key=lambda offer: offer[0]
        )
        if promised >= shared + _WORTH_A_WAIT_TOKENS:
            return False
        pool.share(donor, seq_cache, shared)
        # One whose whole prompt it continues was its own chat's last turn, and so is the first to go.
        outdated = [
            kept for kept in self._kept if kept.seq_cache is donor and shared >= kept.prompt_tokens
        ]
        self._kept = outdated + [kept for kept in self._kept if kept not in outdated]
        self._keep_at_most(len(self._kept) - len(outdated) if self._chats else 0)
        request.computed = pool.make_private(seq_cache, shared)
        num_tokens = len(tokens) + _FIRST_ANSWER_TOKENS if self._grow else request.max_num_tokens
        has_room = self._reserve(seq_cache, min(num_tokens, request.max_num_tokens))
        if not has_room:
            pool.release(seq_cache)
        return has_room

    def grow(self, request: Request) -> bool:
        return not self._grow or self._reserve(request.seq_cache, len(request.token_ids))

    def before_guesses(self, request: Request, num_tokens: int) -> bool:
        return not self._grow or self._reserve(request.seq_cache, num_tokens)

    def after_guesses(self, request: Request, num_tokens: int, all_true: bool) -> int:
        return num_tokens  # the others are written over

    def _reserve(self, seq_cache: SequenceCache, num_tokens: int) -> bool:
        while not self._pool.reserve(seq_cache, num_tokens):
            if not self._kept:
                return False
            self._keep_at_most(len(self._kept) - 1)
        return True

    def release(self, seq_cache: SequenceCache) -> None:
        self._pool.release(seq_cache)

    def before_pass(self, request: Request, num_tokens: int) -> None:
        self._pool.extend(request.seq_cache, num_tokens)

    def after_pass(self, request: Request) -> None:
        self._pool.drop_unseen(request.seq_cache, request.computed)


class HFCacheManager(KVCacheManager):
    """A model's own cache cannot be cut short, so a snapshot is taken where a prompt parts from the one before it."""

    def __init__(self, caches: HFCacheStore, may_reuse: bool, chats: int, snapshots: bool) -> None:
        super().__init__(may_reuse, chats)
        self._caches, self._snapshots = caches, snapshots and may_reuse
        self._snapshot: _Kept | None = None
        self._last_prompt: list[int] = []
        self._before_guesses: SequenceCache | None = None
        self._guessed_for: Request | None = None

    def start(self, request: Request, running: Sequence[Request]) -> bool:
        tokens, most = request.token_ids, request.first_logit

        def reach(prefix: list[int]) -> int:
            return len(prefix) * (common_length(prefix, tokens, most) == len(prefix))

        last = max(self._kept, key=lambda kept: reach(kept.token_ids), default=None)
        by_last, by_snapshot = (
            reach(kept.token_ids) if kept else 0 for kept in (last, self._snapshot)
        )
        request.computed = max(by_last, by_snapshot)
        if any(
            reach(other.token_ids[: other.snapshot_at or 0]) > request.computed for other in running
        ):
            return False
        if last and by_last and by_last >= by_snapshot:
            self._kept.remove(last)
            request.seq_cache = last.seq_cache
        else:
            self._keep_at_most(
                max(0, self._chats - len(running) - 1)
            )  # each takes a running sequence's place
            source = self._snapshot if by_snapshot else None
            request.seq_cache = (
                self._caches.copy(source.seq_cache) if source else self._caches.new()
            )
        common, self._last_prompt = common_length(self._last_prompt, tokens, most), list(tokens)
        if self._snapshots and common >= request.computed + _WORTH_A_WAIT_TOKENS:
            request.snapshot_at = common
        return True

    def before_guesses(self, request: Request, num_tokens: int) -> bool:
        if self._before_guesses:  # another stage's pass has it
            return False
        self._before_guesses, self._guessed_for = self._caches.copy(request.seq_cache), request
        return True

    def after_guesses(self, request: Request, num_tokens: int, all_true: bool) -> int:
        """After a wrong one it goes back, and the true ones are run again with the next pass's."""
        assert self._before_guesses
        if not all_true:
            request.seq_cache, self._before_guesses = self._before_guesses, request.seq_cache
        self._forget_guesses()
        return num_tokens if all_true else request.computed

    def _forget_guesses(self) -> None:
        if self._before_guesses:
            self.release(self._before_guesses)
        self._before_guesses = self._guessed_for = None

    def finish(self, request: Request) -> None:
        if request is self._guessed_for:  # its pass failed
            self._forget_guesses()
        super().finish(request)

    def after_pass(self, request: Request) -> None:
        if request.snapshot_at == request.computed:
            if self._snapshot:
                self.release(self._snapshot.seq_cache)
            self._snapshot = _Kept(
                request.token_ids[: request.computed], self._caches.copy(request.seq_cache)
            )
            request.snapshot_at = None

    def release(self, seq_cache: SequenceCache) -> None:
        self._caches.release(seq_cache)
