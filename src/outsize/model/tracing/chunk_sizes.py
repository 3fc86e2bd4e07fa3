"""Estimates the memory of a chunk at each size that the planner may choose, from two traces."""

from outsize.model.tracing.tracer import Tracer
from outsize.planner.inputs import ChunkShape
from outsize.utils.integers import ceil_div

_MAX_DOUBLINGS = 16


def estimate_chunks(
    tracer: Tracer, context_tokens: int, allowed_tokens: range, all_logits: bool
) -> list[ChunkShape]:
    """Return a shape for the smallest allowed size, for each doubling of it, and for the largest.

    Only the two ends are traced. Memory is convex in the size, so the line between them bounds it.
    """
    min_tokens = allowed_tokens[0]
    max_tokens = allowed_tokens[-1]
    largest = tracer.measure(max_tokens, context_tokens, all_logits).chunk
    if min_tokens == max_tokens:
        return [largest]
    smallest = tracer.measure(min_tokens, context_tokens, all_logits).chunk

    def interpolate(num_tokens: int, low_bytes: int, high_bytes: int) -> int:
        rise_bytes = max(0, high_bytes - low_bytes)
        return low_bytes + ceil_div(rise_bytes * (num_tokens - min_tokens), max_tokens - min_tokens)

    doublings = [min_tokens << power for power in range(_MAX_DOUBLINGS)]
    sizes = [size for size in doublings if size < max_tokens] + [max_tokens]
    return [
        ChunkShape(
            num_tokens=size,
            working_bytes=interpolate(size, smallest.working_bytes, largest.working_bytes),
            paused_bytes=interpolate(size, smallest.paused_bytes, largest.paused_bytes),
        )
        for size in sizes
    ]
