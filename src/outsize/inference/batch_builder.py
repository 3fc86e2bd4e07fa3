"""Packs the next tokens of requests into the chunks of one pass. Nothing is padded."""

from collections.abc import Sequence
from dataclasses import dataclass

from outsize.inference.request import Request
from outsize.model.chunk import Chunk, Span
from outsize.model.compatibility import ExecutionMode
from outsize.planner.kv import EVICTION_STEP
from outsize.planner.plan import ExecutionLayout


@dataclass(frozen=True)
class BatchBuilder:
    layout: ExecutionLayout
    mode: ExecutionMode

    def fill(self, requests: Sequence[Request]) -> list[Chunk]:
        """Each answer gets one token, and prompts the rest of the layout's `pass_tokens`."""
        decoding = [request for request in requests if len(request.token_ids) - request.begun == 1]
        prompts = [request for request in requests if len(request.token_ids) - request.begun > 1]
        chunks = [[_span(request, request.begun, 1) for request in decoding]]
        room = self.layout.pass_tokens - len(decoding)
        if not (
            decoding or self.layout.is_served
        ):  # with nobody to hold up, a prompt need not be held back
            room = max(room, len(prompts[0].token_ids) - prompts[0].begun)
        for request in prompts:
            at, stop = request.begun, request.snapshot_at or len(request.token_ids)
            # With eviction a chunk takes one short step of a prompt, so several prompts go side by side to fill it.
            in_steps = bool(request.seq_cache.kept_tokens)
            index = 0 if in_steps else len(chunks) - 1
            while at < stop and room > 0:
                if size := self._next_size(request, at, stop, room, chunks[index]):
                    chunks[index].append(_span(request, at, size))
                    at, room = at + size, room - size
                elif index + 1 < len(chunks):
                    index += 1
                elif self._may_add_chunk(request, chunks):
                    chunks.append([])
                elif in_steps:
                    break
                else:
                    room = 0
            if len(chunks) > 1 and self.mode is not ExecutionMode.PACKED:
                break
        return [Chunk(tuple(spans)) for spans in chunks if spans]

    def _next_size(
        self, request: Request, at: int, stop: int, room: int, spans: Sequence[Span]
    ) -> int:
        """How many of its tokens the chunk takes."""
        free = self.layout.chunk_tokens - sum(len(span.token_ids) for span in spans)
        if spans and spans[-1].seq_cache is request.seq_cache:
            return 0
        if self.mode is ExecutionMode.UNCHUNKED:
            size = stop - at
        elif request.seq_cache.kept_tokens:
            size = min(stop - at, EVICTION_STEP)
        else:
            return max(0, min(stop - at, room, free))
        return size if size <= free or not spans else 0

    def _may_add_chunk(self, request: Request, chunks: Sequence[Sequence[Span]]) -> bool:
        """Sequences with their own caches either share one chunk, or one of them has the pass to itself."""
        alone = all(span.seq_cache is request.seq_cache for span in chunks[0])
        return len(chunks) < self.layout.chunks_per_pass and (
            alone or self.mode is ExecutionMode.PACKED
        )


def _span(request: Request, start: int, size: int) -> Span:
    num_logits = min(size, max(0, start + size - request.first_logit))
    return Span(
        request.seq_cache,
        request.token_ids[start : start + size],
        start,
        len(request.token_ids),
        num_logits,
    )
