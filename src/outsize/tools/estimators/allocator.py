"""Models PyTorch's CUDA caching allocator, for tensors that are never freed."""

from collections.abc import Iterable

from outsize.utils.integers import round_up
from outsize.utils.units import MiB

# Every allocation is rounded up to a multiple of this.
_MIN_BLOCK_BYTES = 512

# Tensors up to this size come from a pool of their own, and a smaller remainder is not split off.
_SMALL_BYTES = MiB

# Tensors below the first of these sizes share segments of the second.
_MIN_LARGE_BYTES = 10 * MiB
_SHARED_SEGMENT_BYTES = 20 * MiB

# A larger tensor gets a segment of its own, rounded up to a multiple of this.
_SEGMENT_ROUNDING_BYTES = 2 * MiB


def allocated_bytes(sizes: Iterable[int]) -> int:
    """Return what the allocator counts for tensors of `sizes` bytes, allocated in that order."""
    total_bytes = 0
    free_blocks: list[int] = []
    for num_bytes in sizes:
        taken_bytes = _take_block(free_blocks, num_bytes) if num_bytes > _SMALL_BYTES else num_bytes
        total_bytes += round_up(taken_bytes, _MIN_BLOCK_BYTES)
    return total_bytes


def _take_block(free_blocks: list[int], num_bytes: int) -> int:
    """Allocate from the smallest free block that is large enough, or else from a new segment.

    It updates `free_blocks`, and returns the size taken: the whole block if little would be left.
    """
    large_enough = [block_bytes for block_bytes in free_blocks if block_bytes >= num_bytes]
    if large_enough:
        block_bytes = min(large_enough)
        free_blocks.remove(block_bytes)
    elif num_bytes < _MIN_LARGE_BYTES:
        block_bytes = _SHARED_SEGMENT_BYTES
    else:
        block_bytes = round_up(num_bytes, _SEGMENT_ROUNDING_BYTES)

    if block_bytes - num_bytes <= _SMALL_BYTES:
        return block_bytes
    free_blocks.append(block_bytes - num_bytes)
    return num_bytes
