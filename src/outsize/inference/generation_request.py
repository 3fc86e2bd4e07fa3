"""A request that generates an answer, and the result that users get from it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from outsize.errors import OutsizeError, first_line
from outsize.inference.chat.deltas import Answer, AnswerParser, CallStart, Content, Delta
from outsize.inference.request import Request
from outsize.inference.sampler import NotFiniteError, Sampler
from outsize.inference.sampling_params import NO_EXTRAS, ExtraSamplingParams, SamplingParams
from outsize.inference.scoring_request import SCORED_ROWS
from outsize.inference.tokenizer.detokenizer import Detokenizer
from outsize.memory.experts.store import ExpertCounts
from outsize.planner.inputs import MemoryUsage

_MIN_LOGPROB = -9999.0  # JSON has no infinity


@dataclass(frozen=True)
class Result:
    """A whole answer, with what it cost."""

    text: str
    """What is meant for the user, without any reasoning or tool calls."""
    token_ids: list[int]
    """The new tokens, with the one that ended the answer."""
    prompt_tokens: int
    finish_reason: str
    """`stop` (an end-of-text token or a stop string), `tool_calls` or `length`."""
    prefill_seconds: float
    """The time until the first token."""
    decode_seconds: float
    """The time for the tokens after the first."""
    passes: int
    """How many forward steps the answer took part in."""
    bytes_read: int
    """The streamed weights and KV cache of those steps. Loading is not counted."""
    decode_bytes_read: int
    planned_peak: MemoryUsage
    measured_peak: MemoryUsage
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """In OpenAI's form: each has an `id`, and a `function` with a `name` and JSON `arguments`."""
    expert_hit_rate: float | None = None
    """The share of decode's experts that needed no read, or None if the model caches none."""

    @property
    def message(self) -> dict[str, Any]:
        """Return the answer as the assistant's message, to append to a conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = self.tool_calls
        return message

    @property
    def tokens_per_second(self) -> float | None:
        """Return the rate of the tokens after the first, or None if there were none."""
        num_decoded = len(self.token_ids) - 1
        return num_decoded / self.decode_seconds if num_decoded > 0 else None


class TokenLogprobs(NamedTuple):
    """A token's logprob, and the likeliest tokens at its position with theirs."""

    token: int
    logprob: float
    best: list[tuple[int, float]]


@dataclass
class _PhaseCost:
    """What prefill or decode has cost so far."""

    seconds: float = 0.0
    bytes_read: int = 0
    experts_needed: int = 0
    experts_missed: int = 0

    @property
    def expert_hit_rate(self) -> float | None:
        return 1 - self.experts_missed / self.experts_needed if self.experts_needed else None


class GenerationRequest(Request):
    """Samples up to `max_new_tokens` after a prompt. With none, it only scores the prompt.

    A `parser` splits the answer into reasoning, content and tool calls. With none, it is all
    content. The engine's thread only appends to `deltas`, `pieces` and `scores`, so another thread
    may read them.
    """

    def __init__(
        self,
        prompt_ids: list[int],
        max_new_tokens: int,
        params: SamplingParams,
        eos_ids: Collection[int],
        detokenizer: Detokenizer,
        extras: ExtraSamplingParams = NO_EXTRAS,
        parser: AnswerParser | None = None,
    ) -> None:
        scores_prompt = extras.scores_prompt and extras.top_logprobs is not None
        super().__init__(
            prompt_ids,
            first_logit=0 if scores_prompt else len(prompt_ids) - 1,
            max_num_tokens=len(prompt_ids) + max(1, max_new_tokens) - 1,  # the last is never run
        )
        self.max_new_tokens = max_new_tokens
        self.temperature = params.temperature
        self.grammar_bytes = 0
        """The most RAM that the answer's grammar takes while it runs."""
        self.deltas: list[Delta] = []
        """All the answer, as it became certain."""
        self.pieces: list[str] = []
        """The text of those deltas that are content."""
        self.scores: list[TokenLogprobs] = []
        """If asked for: those of a scored prompt after its first token, then the answer's."""
        self._extras = extras
        self._eos_ids = () if params.ignore_eos else eos_ids
        self._sampler = Sampler(params, extras, prompt_ids, self._eos_ids)
        self._detokenizer = detokenizer
        self._parser = parser
        self._has_stopped = False
        self._has_called_tool = False
        self._num_reported_pieces = 0
        self._num_steps = 0
        self._prefill = _PhaseCost()
        self._decode = _PhaseCost()

    def ban(self, token_ids: frozenset[int]) -> None:
        """Rule out some tokens, as a model's generation config may. Call it before any step."""
        self._sampler.ban(token_ids)

    @property
    def new_token_ids(self) -> list[int]:
        """Return the answer's tokens so far."""
        return self.token_ids[self.prompt_tokens :]

    @property
    def text(self) -> str:
        """Return the answer's content so far."""
        return "".join(self.pieces)

    @property
    def answer(self) -> Answer:
        """Return the answer's reasoning, content and tool calls so far."""
        return Answer.join(self.deltas)

    @property
    def stop_string(self) -> str | None:
        """Return the stop string that ended the answer, if one did."""
        return self._detokenizer.stop_string

    @property
    def finish_reason(self) -> str:
        """Return why a finished answer ended, in OpenAI's words."""
        if not self._has_stopped:
            return "length"
        return "tool_calls" if self._has_called_tool else "stop"

    @property
    def is_greedy(self) -> bool:
        """Return whether the next token is simply the likeliest."""
        return self._sampler.is_greedy and self.max_new_tokens > 0

    @property
    def is_decoding(self) -> bool:
        """Return whether the prompt is behind it, and nothing is in flight."""
        has_answer = len(self.token_ids) > self.prompt_tokens
        return has_answer and not self.num_in_flight and not self.snapshot_at

    def process_logits(self, logits: torch.Tensor) -> None:
        """Score the rows that a prompt token follows, and sample from a row that none does."""
        following = self.first_logit + 1
        known_ids = self.token_ids[following : following + len(logits)]
        for start in range(0, len(known_ids), SCORED_ROWS):
            target_ids = known_ids[start : start + SCORED_ROWS]
            rows = logits[start : start + len(target_ids)]
            self._record_scores(self._sampler.logprobs(rows), target_ids)
        self.first_logit += len(known_ids)
        if len(known_ids) == len(logits):
            return
        if self.max_new_tokens == 0:
            self.is_finished = True
        else:
            self._sample(logits[-1])

    def _sample(self, logits: torch.Tensor) -> None:
        try:
            if not logits.is_cpu and self._sampler.needs_only_top_k:
                token, logprobs = self._sampler.sample_top_k(logits)
            else:
                logits = logits.to("cpu", torch.float32, copy=True)
                token, logprobs = self._sampler.sample(logits, self.token_ids)
            if logprobs is not None:
                self._record_scores(logprobs[None], [token])
            self.append_token(token)
        except OutsizeError:
            raise
        except Exception as error:  # It concerns this request alone, and the others go on.
            raise OutsizeError(f"This answer failed: {first_line(error)}") from error

    def _record_scores(self, logprobs: torch.Tensor, token_ids: Sequence[int]) -> None:
        """Add to `scores` from [tokens, vocabulary] logprobs."""
        if logprobs.isnan().any():
            raise NotFiniteError
        logprobs.clamp_(min=_MIN_LOGPROB)
        columns = torch.tensor(token_ids, device=logprobs.device)[:, None]
        own_logprobs = logprobs.gather(1, columns).flatten().tolist()
        best = logprobs.topk(min(self._extras.top_logprobs or 0, logprobs.shape[1]))
        best_ids = best.indices.tolist()
        best_logprobs = best.values.tolist()
        for row, token in enumerate(token_ids):
            alternatives = list(zip(best_ids[row], best_logprobs[row], strict=True))
            self.scores.append(TokenLogprobs(token, own_logprobs[row], alternatives))

    def append_token(self, token: int) -> None:
        """Add a token and its text, and finish if it ends the answer."""
        super().append_token(token)
        is_eos = token in self._eos_ids
        piece = "" if is_eos else self._detokenizer.add(token)
        self._has_stopped = is_eos or self._detokenizer.stopped
        is_last = self._has_stopped or len(self.token_ids) > self.max_num_tokens
        if is_last:
            piece += self._detokenizer.finish()
        is_last = is_last or token in self._extras.stop_ids
        self._add_text(piece, is_last=is_last)
        if is_last:
            self.is_finished = True
            self._sampler.release_constraint()

    def _add_text(self, piece: str, *, is_last: bool) -> None:
        deltas: list[Delta] = [Content(piece)] if piece else []
        if self._parser:
            deltas = self._parser.feed(piece)
            if is_last:
                deltas += self._parser.finish()
        self._has_called_tool |= any(isinstance(delta, CallStart) for delta in deltas)
        self.pieces += [delta.text for delta in deltas if isinstance(delta, Content)]
        self.deltas += deltas

    def record_step(self, seconds: float, bytes_read: int, experts: ExpertCounts) -> None:
        """Count a forward step toward prefill if it gave at most the first token, else decode."""
        is_decode = len(self.token_ids) > self.prompt_tokens + 1
        cost = self._decode if is_decode else self._prefill
        cost.seconds += seconds
        cost.bytes_read += bytes_read
        cost.experts_needed += experts.num_needed
        cost.experts_missed += experts.num_missed
        self._num_steps += 1

    def take_new_text(self) -> str:
        """Return the text that has become certain since the last call."""
        new_pieces = self.pieces[self._num_reported_pieces :]
        self._num_reported_pieces = len(self.pieces)
        return "".join(new_pieces)

    def result(self, planned_peak: MemoryUsage, measured_peak: MemoryUsage) -> Result:
        """Return the finished answer, or raise the error that ended it."""
        if self.error:
            raise self.error
        answer = self.answer
        return Result(
            text=answer.content,
            reasoning=answer.reasoning,
            tool_calls=answer.tool_calls,
            token_ids=self.new_token_ids,
            prompt_tokens=self.prompt_tokens,
            finish_reason=self.finish_reason,
            prefill_seconds=self._prefill.seconds,
            decode_seconds=self._decode.seconds,
            passes=self._num_steps,
            bytes_read=self._prefill.bytes_read + self._decode.bytes_read,
            decode_bytes_read=self._decode.bytes_read,
            expert_hit_rate=self._decode.expert_hit_rate,
            planned_peak=planned_peak,
            measured_peak=measured_peak,
        )
