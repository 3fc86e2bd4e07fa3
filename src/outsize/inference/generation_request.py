"""One answer, as it is written."""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from outsize.inference.request import Request
from outsize.inference.sampling import Sampler, SamplingParams
from outsize.inference.tokenizer.detokenizer import Detokenizer
from outsize.planner.inputs import MemoryUsage


@dataclass(frozen=True)
class Result:
    text: str
    token_ids: list[int]
    """The new tokens, with the one that ended the answer."""
    prompt_tokens: int
    finish_reason: str
    """`stop` (an end-of-text token or a stop string) or `length`."""
    prefill_seconds: float
    """Until the first token."""
    decode_seconds: float
    """For the tokens after the first."""
    passes: int
    bytes_read: int
    """Of streamed weights and KV cache, in the passes that it shared. Loading resident weights is not counted."""
    decode_bytes_read: int
    planned_peak: MemoryUsage
    measured_peak: MemoryUsage

    @property
    def tokens_per_second(self) -> float | None:
        return (len(self.token_ids) - 1) / self.decode_seconds if len(self.token_ids) > 1 else None


class GenerationRequest(Request):
    """Samples up to `new_tokens`, and gathers their text in `pieces`."""

    def __init__(
        self,
        prompt: list[int],
        new_tokens: int,
        sampling: SamplingParams,
        eos_ids: Collection[int],
        text: Detokenizer,
    ) -> None:
        super().__init__(
            prompt, len(prompt) - 1, len(prompt) + new_tokens - 1
        )  # the last token is never run
        self.max_new_tokens, self.temperature = new_tokens, sampling.temperature
        self._sampler, self._text = Sampler(sampling), text
        self._eos_ids = () if sampling.ignore_eos else eos_ids
        self._seconds, self._bytes_read, self._passes = (
            [0.0, 0.0],
            [0, 0],
            0,
        )  # of prefill and of decode
        self._stopped = False
        self.pieces: list[str] = []

    def take(self, logits: torch.Tensor) -> None:
        self.add(self._sampler.choose(logits[-1].to("cpu", torch.float32), self.token_ids))

    @property
    def takes_the_best(self) -> bool:
        return self._sampler.takes_the_best

    @property
    def is_decoding(self) -> bool:
        return (
            len(self.token_ids) > self.prompt_tokens and not self.under_way and not self.snapshot_at
        )

    def add(self, token: int) -> None:
        self.token_ids.append(token)
        self.first_logit += 1
        piece = "" if token in self._eos_ids else self._text.add(token)
        self.is_finished = (
            token in self._eos_ids
            or self._text.stopped
            or len(self.token_ids) > self.max_num_tokens
        )
        piece += self._text.finish() if self.is_finished else ""
        self._stopped = token in self._eos_ids or self._text.stopped
        self.pieces += [piece] if piece else []

    def account(self, seconds: float, bytes_read: int) -> None:
        decoding = len(self.token_ids) > self.prompt_tokens + 1
        self._seconds[decoding] += seconds
        self._bytes_read[decoding] += bytes_read
        self._passes += 1

    @property
    def finish_reason(self) -> str:
        return "stop" if self._stopped else "length"

    def result(self, planned_peak: MemoryUsage, measured_peak: MemoryUsage) -> Result:
        if self.error:
            raise self.error
        return Result(
            "".join(self.pieces),
            self.token_ids[self.prompt_tokens :],
            self.prompt_tokens,
            self.finish_reason,
            self._seconds[0],
            self._seconds[1],
            self._passes,
            sum(self._bytes_read),
            self._bytes_read[1],
            planned_peak,
            measured_peak,
        )
