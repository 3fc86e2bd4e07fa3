"""Chooses each next token from its logits. Only a greedy request on a GPU bypasses this."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch

from outsize.errors import OutsizeError
from outsize.inference import large_vocabulary
from outsize.inference.sampling_params import (
    NO_EXTRAS,
    ExtraSamplingParams,
    Penalties,
    SamplingParams,
    TokenConstraint,
)

BYTES_PER_VOCABULARY_ENTRY = 48  # for the logits and the sampler's sorted copies
_MIN_TEMPERATURE = 1e-6


class NotFiniteError(OutsizeError):
    """The model gave logits that are NaN or infinite."""

    def __init__(self) -> None:
        super().__init__(
            "The model's output is not finite. Try --dtype float32, or check the weights."
        )


class Sample(NamedTuple):
    """A chosen token, and the [vocabulary] logprobs to report with it, if any were asked for."""

    token: int
    logprobs: torch.Tensor | None


class Sampler:
    """Samples the tokens of one answer. It leaves torch's global generator alone."""

    def __init__(
        self,
        params: SamplingParams,
        extras: ExtraSamplingParams = NO_EXTRAS,
        prompt_ids: Sequence[int] = (),
        eos_ids: Collection[int] = (),
    ) -> None:
        self._params = params
        self._extras = extras
        self._eos_ids = eos_ids
        self._generator = torch.Generator()
        if params.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(params.seed % 2**64)
        self._answer_counts = Counter[int]()
        self._prompt_counts = Counter[int]()
        if extras.prompt_penalties != Penalties():
            self._prompt_counts.update(prompt_ids[: extras.num_penalized_prompt_tokens])
        self._tokens_into_sentence: int | None = None

    @property
    def is_greedy(self) -> bool:
        """Return whether `sample` gives the token with the highest logit, and nothing else."""
        params = self._params
        is_plain = params.repetition_penalty == 1 and self._extras == NO_EXTRAS
        return is_plain and params.temperature == 0

    @property
    def needs_only_top_k(self) -> bool:
        """Return whether `sample_top_k` draws as `sample` does."""
        params = self._params
        return params.top_k >= 1 and params.repetition_penalty == 1 and self._extras == NO_EXTRAS

    def sample_top_k(self, logits: torch.Tensor) -> Sample:
        """Choose a token from logits on a GPU, which finds the candidates and sends only those."""
        best = logits.topk(min(int(self._params.top_k), len(logits)))
        # float32 holds any token's id exactly, and one copy is one wait.
        values, token_ids = torch.stack([best.values.float(), best.indices.float()]).cpu()
        token = int(token_ids[self._draw(values, ())])
        self._accept(token)
        return Sample(token, None)

    def sample(self, logits: torch.Tensor, token_ids: Sequence[int]) -> Sample:
        """Choose the token after `token_ids`. The float32 CPU `logits` are overwritten."""
        nucleus = self._extras.nucleus
        if nucleus is None:
            wants_logprobs = self._extras.top_logprobs is not None
            logprobs = self.logprobs(logits) if wants_logprobs else None
            self._apply_extras(logits)
            token = self._draw(logits, token_ids)
        else:
            # metaseq reports logprobs after the penalties, and normalizes them again to sample.
            logprobs = self.logprobs(logits)
            self._apply_extras(logprobs)
            if nucleus.is_greedy:
                token = int(logprobs.argmax())
            else:
                logprobs = logprobs.log_softmax(-1)
                kept = nucleus.truncate(logprobs, self._tokens_into_sentence)
                token = self._draw(kept, token_ids)
        self._accept(token)
        return Sample(token, logprobs)

    def logprobs(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the model's own logprobs. Only metaseq's are scaled by the temperature."""
        nucleus = self._extras.nucleus
        if nucleus and nucleus.temperature:
            return (logits.float() / nucleus.temperature).log_softmax(-1)
        return logits.float().log_softmax(-1)

    def ban(self, token_ids: frozenset[int]) -> None:
        """Never choose these tokens either."""
        self._extras = replace(self._extras, banned_ids=self._extras.banned_ids | token_ids)

    def release_constraint(self) -> None:
        """Free the constraint of an answer that has ended, since a compiled grammar is large."""
        vars(self).pop("_constraint", None)

    @cached_property
    def _constraint(self) -> TokenConstraint | None:
        make_constraint = self._extras.make_constraint
        return make_constraint() if make_constraint else None

    def _apply_extras(self, logits: torch.Tensor) -> None:
        """Apply the bans, penalties, biases and constraint to `logits`, in place."""
        extras = self._extras
        banned_ids = list(extras.banned_ids)
        if extras.min_new_tokens and self._answer_counts.total() < extras.min_new_tokens:
            banned_ids += [*self._eos_ids, *extras.stop_ids]
        if banned_ids:
            logits[banned_ids] = -torch.inf
        _penalize(logits, self._answer_counts, extras.penalties)
        _penalize(logits, self._prompt_counts, extras.prompt_penalties)
        if extras.biases:
            logits[list(extras.biases)] += torch.tensor(list(extras.biases.values()))
        if self._constraint:
            self._constraint.mask(logits)

    def _accept(self, token: int) -> None:
        """Update all that depends on the answer so far."""
        self._answer_counts[token] += 1
        if self._constraint:
            self._constraint.accept(token)
        nucleus = self._extras.nucleus
        if nucleus and token in nucleus.sentence_end_ids:
            self._tokens_into_sentence = 0
        else:
            self._tokens_into_sentence = (self._tokens_into_sentence or 0) + 1

    def _draw(self, logits: torch.Tensor, token_ids: Sequence[int]) -> int:
        """Choose a token by the repetition penalty, the temperature and the filters."""
        _penalize_repetition(logits, token_ids, self._params.repetition_penalty)
        params = self._params
        best_id = int(logits.numpy().argmax())  # It finds any NaN, and is faster than torch's.
        best_logit = float(logits[best_id])
        if not math.isfinite(best_logit):
            raise NotFiniteError
        if params.temperature == 0:
            return best_id
        keeps_few = 1 <= params.top_k < len(logits)
        if len(logits) >= large_vocabulary.MIN_VOCABULARY and not keeps_few:
            temperature = max(params.temperature, _MIN_TEMPERATURE)
            weights = logits.sub_(best_logit).div_(temperature).exp_()
            return large_vocabulary.draw(weights, params.top_p, params.min_p, self._generator)
        probabilities, candidate_ids = self._candidates(logits)
        drawn = torch.multinomial(probabilities, 1, generator=self._generator)
        return int(candidate_ids[drawn])

    def _candidates(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the probabilities and ids of the tokens that pass top-k, top-p and min-p."""
        params = self._params
        vocabulary_size = len(logits)
        if params.top_k >= 1 or params.top_p < 1:
            top_k = min(int(params.top_k) or vocabulary_size, vocabulary_size)
            logits, token_ids = large_vocabulary.top_k(logits, top_k)
        else:
            token_ids = torch.arange(vocabulary_size)
        temperature = max(params.temperature, _MIN_TEMPERATURE)
        probabilities = ((logits - logits.max()) / temperature).softmax(0)
        is_kept = probabilities >= params.min_p * probabilities.max()
        if params.top_p < 1:
            is_kept[1:] &= probabilities.cumsum(0)[:-1] < params.top_p
        kept = probabilities[is_kept]
        return kept / kept.sum(), token_ids[is_kept]


def _penalize(logits: torch.Tensor, counts: Mapping[int, int], penalties: Penalties) -> None:
    if not counts or not (penalties.presence or penalties.frequency):
        return
    appearances = torch.tensor(list(counts.values()), dtype=torch.float32)
    logits[list(counts)] -= penalties.presence + penalties.frequency * appearances


def _penalize_repetition(logits: torch.Tensor, token_ids: Sequence[int], penalty: float) -> None:
    if penalty == 1:
        return
    seen_ids = torch.tensor(list(set(token_ids)))
    seen = logits[seen_ids]
    logits[seen_ids] = torch.where(seen < 0, seen * penalty, seen / penalty)
