"""What PyTorch's CUDA allocator counts for tensors that are never freed."""

from collections.abc import Iterable

from outsize.utils.units import MiB


def allocated_bytes(sizes: Iterable[int]) -> int:
    """A tensor takes the smallest free block that holds it, and the whole block if 1 MiB or less would be left."""
    total, free = 0, list[int]()
    for size in sizes:
        if size > MiB:
            if (block := min((block for block in free if block >= size), default=None)) is None:
                block = 20 * MiB if size < 10 * MiB else -(-size // (2 * MiB)) * 2 * MiB
            else:
                free.remove(block)
            if block - size > MiB:
                free.append(block - size)
            else:
                size = block
        total += -(-size // 512) * 512
    return total
