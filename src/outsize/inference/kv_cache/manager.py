"""Gives each request its cache, starting from a prefix that another has computed if it can."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from outsize.inference.request import Request
from outsize.memory.kv_cache.page_pool import SequenceCache
from outsize.model.chunk import Span

WORTH_A_WAIT_TOKENS = 32  # A shared prefix this long is worth waiting for, or a snapshot.


class CachedPrefix(NamedTuple):
    """A cache that no running request owns, and the tokens that it holds."""

    token_ids: list[int]
    seq_cache: SequenceCache
    prompt_tokens: int = 0
    is_snapshot: bool = False
    """Whether it was taken partway through a prompt, at the end of a page."""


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
        self._cached: list[CachedPrefix] = []  # The first is the next to be dropped.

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

    def grow_to(self, request: Request, num_tokens: int) -> bool:
        """Give a request the pages for so many tokens now. Return False if there are too few."""
        return True

    def place_states(self, span: Span) -> Span:
        """Return a span that is being scheduled, with the slots of any recurrent states."""
        return span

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
            self._cached.append(CachedPrefix(token_ids, request.seq_cache, request.prompt_tokens))
        else:
            self.release(request.seq_cache)

    def _keep_at_most(self, count: int) -> None:
        while len(self._cached) > count:
            self.release(self._cached.pop(0).seq_cache)


def reusable_length(request: Request, token_ids: list[int]) -> int:
    """Return how many of `token_ids` start the request, short of those that must give logits."""
    return common_length(token_ids, request.token_ids, request.first_logit)


def length_if_continued(request: Request, prefix: list[int]) -> int:
    """Return the length of `prefix` if the request can reuse all of it, and otherwise 0."""
    return len(prefix) if reusable_length(request, prefix) == len(prefix) else 0
