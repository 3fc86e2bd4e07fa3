"""A sequence that the engine is asked to run, and what it gains in each step."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from outsize.errors import OutsizeError
from outsize.memory.experts.store import ExpertCounts
from outsize.memory.kv_cache.page_pool import SequenceCache


class Request(ABC):
    """Tokens to run through the model. Those from `first_logit` on give logits."""

    def __init__(self, token_ids: Sequence[int], first_logit: int, max_num_tokens: int) -> None:
        self.token_ids = list(token_ids)
        """The prompt, and then the tokens that have been generated."""
        self.prompt_tokens = len(token_ids)
        self.first_logit = first_logit
        self.max_num_tokens = max_num_tokens
        """The most tokens that will be run, and so cached."""
        self.shows_progress = False
        self.is_finished = False
        self.error: OutsizeError | None = None

        # The scheduler and the cache manager keep the rest up to date.
        self.seq_cache = SequenceCache()
        self.num_computed = 0
        """How many of `token_ids` the cache holds."""
        self.num_in_flight = 0
        """How many more are in forward steps that have begun."""
        self.reused_tokens = 0
        """How many tokens of the prompt came from another sequence's cache."""
        self.length_when_run = 0
        """The length of `token_ids` when the request was last scheduled."""
        self.last_step_at = 0.0
        self.snapshot_at: int | None = None
        """The length at which a step has to end, so that the cache is kept as it is there."""
        self._num_reported = len(token_ids)

    @property
    def num_scheduled(self) -> int:
        """Return how many tokens are computed or in flight."""
        return self.num_computed + self.num_in_flight

    @property
    def is_greedy(self) -> bool:
        """Return whether the engine may call `append_token` with the likeliest token itself."""
        return False

    @abstractmethod
    def process_logits(self, logits: torch.Tensor) -> None:
        """Take the next [rows, vocabulary] logits, on the model's device.

        After the row of its last token, a request has either appended a token or finished.
        """

    def append_token(self, token: int) -> None:
        """Add a generated token, whose logits will be wanted next."""
        self.token_ids.append(token)
        self.first_logit += 1

    def record_step(self, seconds: float, bytes_read: int, experts: ExpertCounts) -> None:  # noqa: B027
        """Note the cost of a forward step that the request was in, after that step's logits."""

    def take_new_tokens(self) -> list[int]:
        """Return the tokens that were generated since the last call."""
        new_token_ids = self.token_ids[self._num_reported :]
        self._num_reported = len(self.token_ids)
        return new_token_ids

    def take_new_text(self) -> str:
        """Return the text that has become certain since the last call."""
        return ""

    def fail(self, error: OutsizeError) -> None:
        """Finish with an error, which does not affect other requests."""
        self.error = error
        self.is_finished = True


@dataclass(frozen=True)
class RequestOutput:
    """What a request gained in one step of the engine."""

    request: Request
    token_ids: list[int]
    text: str
    is_last: bool
    """Whether the engine has let go of the request. It may have failed or been aborted."""
