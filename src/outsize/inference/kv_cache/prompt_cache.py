"""Keeps the computed pages of prompts on disk, so that they outlast the process.

Each page is an entry, named by a hash of the model and of all the tokens up to the page's end. A
hybrid model also has an entry for each snapshot of its states, and can go on only from one.
"""

import hashlib
import sys
import time
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch

from outsize.checkpoint.prompt_cache_dir import DamagedEntry, PromptCacheDir, entry_disk_bytes
from outsize.inference.request import Request
from outsize.memory.kv_cache.cache_contents import CacheContents
from outsize.memory.kv_cache.page_pool import DROPPED, PagePool
from outsize.planner.kv import PAGE_TOKENS
from outsize.utils.reporter import Reporter

VERSION = 1
_RANK_STEP_NS = 1000  # Most file systems keep times at least this finely.


@dataclass
class _Prompt:
    """The entries of one request's prompt."""

    digests: list[str]
    """One for each whole page."""
    used_at: int
    num_saved_pages: int = 0
    first_damaged_page: int = sys.maxsize

    def page_name(self, index: int) -> str:
        """Return the name of a page's entry."""
        return f"{self.digests[index]}.page{VERSION}"

    def states_name(self, num_pages: int) -> str:
        """Return the name of the entry with the states after so many pages."""
        return f"{self.digests[num_pages - 1]}.states{VERSION}"

    def rank(self, index: int) -> int:
        """Return a page's rank. A prompt is evicted from its end, so that the rest stays of use."""
        return self.used_at - index * _RANK_STEP_NS


class PromptCache:
    """Saves and restores the prompts of one model, whose `identity` is all that affects them."""

    def __init__(
        self,
        folder: PromptCacheDir,
        contents: CacheContents,
        identity: bytes,
        max_bytes: int,
        reporter: Reporter,
    ) -> None:
        self._folder = folder
        self._contents = contents
        self._identity = identity
        self._max_bytes = max_bytes
        self._reporter = reporter
        self._has_warned = False
        self._prompts: WeakKeyDictionary[Request, _Prompt] = WeakKeyDictionary()
        with self._writing():  # An earlier job may have been allowed more.
            folder.make_room(0, max_bytes=max_bytes, below_rank=time.time_ns())

    def _prompt(self, request: Request) -> _Prompt:
        if request not in self._prompts:
            digest = hashlib.sha256(self._identity)
            digests = []
            for stop in range(PAGE_TOKENS, request.prompt_tokens + 1, PAGE_TOKENS):
                digest.update(array("q", request.token_ids[stop - PAGE_TOKENS : stop]))
                digests.append(digest.hexdigest())
            self._prompts[request] = _Prompt(digests, used_at=time.time_ns())
        return self._prompts[request]

    def stored_tokens(self, request: Request) -> int:
        """Return how many tokens of a request have their pages on disk, and need no logits."""
        prompt = self._prompt(request)
        max_pages = min(len(prompt.digests), request.first_logit // PAGE_TOKENS)
        num_pages = 0
        while num_pages < max_pages and self._folder.has(prompt.page_name(num_pages)):
            num_pages += 1
        return num_pages * PAGE_TOKENS

    def restorable_tokens(self, request: Request) -> int:
        """Return how many tokens of a request can be restored, with any states after them."""
        prompt = self._prompt(request)
        num_pages = min(self.stored_tokens(request) // PAGE_TOKENS, prompt.first_damaged_page)
        if self._contents.states_bytes:
            while num_pages and not self._folder.has(prompt.states_name(num_pages)):
                num_pages -= 1
        return num_pages * PAGE_TOKENS

    @torch.inference_mode()
    def restore(self, request: Request, pool: PagePool) -> bool:
        """Load whatever goes further than the tokens that a starting request has computed.

        Return False if an entry was damaged. The request's cache must then be released.
        """
        num_tokens = self.restorable_tokens(request)
        if num_tokens <= request.num_computed:
            return True
        prompt = self._prompt(request)
        seq_cache = request.seq_cache
        num_pages = num_tokens // PAGE_TOKENS
        pool.skip_to(seq_cache, num_tokens)
        try:
            for index in range(request.num_computed // PAGE_TOKENS, num_pages):
                with self._folder.reading(prompt.page_name(index)) as read_into:
                    self._contents.import_page(seq_cache, index, read_into)
            if self._contents.states_bytes:
                with self._folder.reading(prompt.states_name(num_pages)) as read_into:
                    self._contents.import_states(seq_cache.state_slot, read_into)
        except DamagedEntry as error:
            self._reporter.warn(f"The prompt cache's entry {error} was damaged, and is dropped.")
            prompt.first_damaged_page = index  # Even if it could not be removed.
            return False
        request.num_computed = num_tokens
        return True

    @torch.inference_mode()
    def save_pages(self, request: Request) -> None:
        """Write the whole pages of a prompt that have been computed since the last call."""
        prompt = self._prompt(request)
        num_pages = min(len(prompt.digests), request.num_computed // PAGE_TOKENS)
        if num_pages <= prompt.num_saved_pages:
            return
        seq_cache = request.seq_cache
        page_bytes = self._contents.page_bytes
        with self._writing():
            missing = []
            for index in range(prompt.num_saved_pages, num_pages):
                self._folder.set_rank(prompt.states_name(index + 1), prompt.rank(index))
                is_stored = self._folder.set_rank(prompt.page_name(index), prompt.rank(index))
                is_whole = all(pages[index] != DROPPED for pages in seq_cache.pages.values())
                if is_whole and not is_stored:
                    missing.append(index)
            if missing:
                self._make_room(len(missing) * entry_disk_bytes(page_bytes), prompt, num_pages)
            for index in missing:
                parts = self._contents.export_page(seq_cache, index)
                name = prompt.page_name(index)
                self._folder.write(name, parts, num_bytes=page_bytes, rank=prompt.rank(index))
        prompt.num_saved_pages = num_pages

    @torch.inference_mode()
    def save_states(self, request: Request, num_tokens: int, slot: int) -> None:
        """Write a snapshot of a request's states, once the pages before it have been saved."""
        prompt = self._prompt(request)
        num_pages = num_tokens // PAGE_TOKENS
        num_bytes = self._contents.states_bytes
        if num_tokens > self.stored_tokens(request):
            return
        with self._writing():
            self._make_room(entry_disk_bytes(num_bytes), prompt, num_pages)
            self._folder.write(
                prompt.states_name(num_pages),
                self._contents.export_states(slot),
                num_bytes=num_bytes,
                rank=prompt.rank(num_pages - 1),
            )

    def _make_room(self, num_bytes: int, prompt: _Prompt, num_pages: int) -> None:
        """Evict anything but the first `num_pages` of `prompt`, and what has been used since."""
        lowest_kept = prompt.rank(num_pages - 1)
        self._folder.make_room(num_bytes, max_bytes=self._max_bytes, below_rank=lowest_kept)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Let the answer go on if the disk fails, with one warning."""
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                self._reporter.warn(
                    f"Cannot write to {self._folder.folder}: {error.strerror}. "
                    "New prompts are not kept."
                )
