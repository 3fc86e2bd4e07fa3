"""The loop that writes one answer."""

import time
from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from outsize.generate.sampling import Sampler, Sampling
from outsize.generate.text import TextStream
from outsize.planner.inputs import Footprint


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
    """Of streamed weights, in prefill and decode. Loading the resident ones is not counted."""
    decode_bytes_read: int
    planned_peak: Footprint
    measured_peak: Footprint

    @property
    def tokens_per_second(self) -> float | None:
        return (len(self.token_ids) - 1) / self.decode_seconds if len(self.token_ids) > 1 else None


class Step(NamedTuple):
    """The logits after some tokens, and what they cost."""

    logits: torch.Tensor
    passes: int
    bytes_read: int


def write_answer(
    step: Callable[[list[int]], Step],
    prompt: list[int],
    sampling: Sampling,
    most_tokens: int,
    eos_ids: Collection[int],
    text: TextStream,
    peaks: Callable[[], tuple[Footprint, Footprint]],
) -> Generator[str, None, Result]:
    """Yields the answer's text piece by piece. Time spent by the caller between pieces is not counted."""
    sampler, token_ids, pieces = Sampler(sampling), list(prompt), []
    seconds, bytes_read, passes = [0.0, 0.0], [0, 0], 0  # of prefill and of decode
    stopped = False
    while not stopped and len(token_ids) < len(prompt) + most_tokens:
        decoding, start = len(token_ids) > len(prompt), time.perf_counter()
        outcome = step(token_ids)
        token = sampler.choose(outcome.logits, token_ids)
        token_ids.append(token)
        at_end = token in eos_ids and not sampling.ignore_eos
        piece = "" if at_end else text.add(token)
        stopped = at_end or text.stopped
        seconds[decoding] += time.perf_counter() - start
        bytes_read[decoding] += outcome.bytes_read
        passes += outcome.passes
        if piece:
            pieces.append(piece)
            yield piece
    if piece := text.finish():
        pieces.append(piece)
        yield piece
    return Result(
        "".join(pieces), token_ids[len(prompt) :], len(prompt), "stop" if stopped or text.stopped else "length",
        seconds[0], seconds[1], passes, sum(bytes_read), bytes_read[1], *peaks(),
    )  # fmt: skip
