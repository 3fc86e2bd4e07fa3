"""Packs the next tokens of requests into the chunks of one forward step. Nothing is padded."""

from collections.abc import Sequence
from dataclasses import dataclass

from outsize.inference.request import Request
from outsize.model.chunk import Chunk, Span
from outsize.model.compatibility import ExecutionMode
from outsize.planner.kv import EVICTION_STEP
from outsize.planner.plan import ExecutionLayout


@dataclass(frozen=True)
class BatchBuilder:
    """Builds forward steps within the sizes that `layout` has memory for."""

    layout: ExecutionLayout
    mode: ExecutionMode

    def build(self, requests: Sequence[Request]) -> list[Chunk]:
        """Give each decoding request one token, and prompts the rest of the step's tokens."""
        decoding = [request for request in requests if _num_unscheduled(request) == 1]
        prefilling = [request for request in requests if _num_unscheduled(request) > 1]
        chunks = [[_span(request, request.num_scheduled, 1) for request in decoding]]

        token_budget = self.layout.pass_tokens - len(decoding)
        if not decoding and not self.layout.is_served:
            # Nobody is waiting for a token, so the first prompt need not be cut short.
            token_budget = max(token_budget, _num_unscheduled(prefilling[0]))

        for request in prefilling:
            token_budget = self._add_prompt(request, chunks, token_budget)
            if len(chunks) > 1 and self.mode is not ExecutionMode.PACKED:
                break
        return [Chunk(tuple(spans)) for spans in chunks if spans]

    def _add_prompt(self, request: Request, chunks: list[list[Span]], token_budget: int) -> int:
        """Add as much of a prompt to `chunks` as fits, and return the budget that is left."""
        position = request.num_scheduled
        stop = request.snapshot_at or len(request.token_ids)
        # With eviction, a chunk takes only a short piece of each prompt. Several prompts then go
        # side by side to fill it, so each starts from the first chunk.
        evicts = bool(request.seq_cache.kept_tokens)
        index = 0 if evicts else len(chunks) - 1
        while position < stop and token_budget > 0:
            num_tokens = self._span_length(request, stop - position, token_budget, chunks[index])
            if num_tokens:
                chunks[index].append(_span(request, position, num_tokens))
                position += num_tokens
                token_budget -= num_tokens
            elif index + 1 < len(chunks):
                index += 1
            elif self._may_add_chunk(request, chunks):
                chunks.append([])
            else:
                return token_budget if evicts else 0
        return token_budget

    def _span_length(
        self, request: Request, num_left: int, token_budget: int, spans: Sequence[Span]
    ) -> int:
        """Return how many of a prompt's `num_left` tokens can join the chunk that has `spans`."""
        if spans and spans[-1].seq_cache is request.seq_cache:
            return 0  # A chunk holds one span of each sequence.
        num_free = self.layout.chunk_tokens - sum(len(span.token_ids) for span in spans)
        if self.mode is ExecutionMode.UNCHUNKED:
            indivisible = num_left
        elif request.seq_cache.kept_tokens:
            indivisible = min(num_left, EVICTION_STEP)
        else:
            return max(0, min(num_left, token_budget, num_free))
        return indivisible if indivisible <= num_free or not spans else 0

    def _may_add_chunk(self, request: Request, chunks: Sequence[Sequence[Span]]) -> bool:
        """Sequences on transformers' caches share one chunk, or one has the step to itself."""
        if len(chunks) >= self.layout.chunks_per_pass:
            return False
        is_alone = all(span.seq_cache is request.seq_cache for span in chunks[0])
        return is_alone or self.mode is ExecutionMode.PACKED


def _num_unscheduled(request: Request) -> int:
    return len(request.token_ids) - request.num_scheduled


def _span(request: Request, start: int, num_tokens: int) -> Span:
    stop = start + num_tokens
    return Span(
        seq_cache=request.seq_cache,
        token_ids=request.token_ids[start:stop],
        start=start,
        known_tokens=len(request.token_ids),
        num_logits=min(num_tokens, max(0, stop - request.first_logit)),
    )
