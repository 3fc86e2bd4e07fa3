"""What the batcher is asked to do with one sequence."""

from abc import ABC, abstractmethod

import torch

from outsize.errors import OutsizeError
from outsize.memory.kv_cache.page_pool import SequenceCache

NOT_FINITE = "The model's output is not finite. Try --dtype float32, or check the weights."
SCORED_ROWS = 16
SCORE_BYTES_PER_VOCABULARY_ENTRY = 3 * 4 * SCORED_ROWS


class Request(ABC):
    """Tokens to run, of which those from `first_logit` on give logits. Setting `is_finished` cancels it."""

    def __init__(self, token_ids: list[int], first_logit: int, max_num_tokens: int) -> None:
        self.token_ids, self.first_logit, self.max_num_tokens = (
            list(token_ids),
            first_logit,
            max_num_tokens,
        )
        self.prompt_tokens = len(token_ids)
        self.shows_progress = self.is_finished = False
        self.error: OutsizeError | None = None
        # The batcher's own:
        self.seq_cache = SequenceCache()
        self.computed = self.reused_tokens = 0
        self.under_way = 0
        """Tokens after those, in passes that have begun."""
        self.accounted_at = 0.0
        self.length_when_run = 0
        self.snapshot_at: int | None = None

    @property
    def begun(self) -> int:
        return self.computed + self.under_way

    @abstractmethod
    def take(self, logits: torch.Tensor) -> None:
        """Gets the next [rows, vocabulary] logits, on the model's device. It adds a token, or is done by the last."""

    def account(self, seconds: float, bytes_read: int) -> None:  # noqa: B027
        """Gets the cost of each pass that it was part of, after that pass's logits."""


class ScoringRequest(Request):
    """The log-probability of each token after the first `num_given`."""

    def __init__(self, token_ids: list[int], num_given: int) -> None:
        super().__init__(token_ids[:-1], num_given - 1, len(token_ids) - 1)
        self._targets = token_ids[num_given:]
        self.logprobs: list[float] = []

    def take(self, logits: torch.Tensor) -> None:
        for rows in logits.split(SCORED_ROWS):
            targets = torch.tensor(
                self._targets[len(self.logprobs) :][: len(rows)], device=rows.device
            )
            logprobs = rows.float().log_softmax(-1).gather(1, targets[:, None])
            if logprobs.isnan().any():
                raise OutsizeError(NOT_FINITE)
            self.logprobs += logprobs.flatten().tolist()
        self.is_finished = len(self.logprobs) == len(self._targets)
