"""A request for the log-probabilities of given tokens, as `score` and `eval` make."""

import torch

from outsize.inference.request import Request
from outsize.inference.sampler import NotFiniteError

SCORED_ROWS = 16  # of logits, that are turned into float32 logprobs at a time
SCORE_BYTES_PER_VOCABULARY_ENTRY = 3 * 4 * SCORED_ROWS


class ScoringRequest(Request):
    """Gathers in `logprobs` the log-probability of each token after the first `num_given`."""

    def __init__(self, token_ids: list[int], num_given: int) -> None:
        super().__init__(
            token_ids[:-1], first_logit=num_given - 1, max_num_tokens=len(token_ids) - 1
        )
        self._target_ids = token_ids[num_given:]
        self.logprobs: list[float] = []

    def process_logits(self, logits: torch.Tensor) -> None:
        """Score the target that follows each row."""
        for rows in logits.split(SCORED_ROWS):
            start = len(self.logprobs)
            targets = torch.tensor(self._target_ids[start : start + len(rows)], device=rows.device)
            logprobs = rows.float().log_softmax(-1).gather(1, targets[:, None])
            if logprobs.isnan().any():
                raise NotFiniteError
            self.logprobs += logprobs.flatten().tolist()
        self.is_finished = len(self.logprobs) == len(self._target_ids)
