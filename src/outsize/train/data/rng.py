"""Seeded choices that need no state. They come from a hash, so no library's release can change a checkpoint's order."""

import hashlib


def random_bytes(num_bytes: int, *key: int | str) -> bytes:
    return hashlib.shake_128(" ".join(map(str, key)).encode()).digest(num_bytes)


def fraction(*key: int | str) -> float:
    return int.from_bytes(random_bytes(6, *key)) / 2**48


def shuffled(index: int, length: int, *key: int | str) -> int:
    """Item `index` of a shuffled `range(length)`: a Feistel network, applied until its result is in range."""
    half_bits = max(2, ((length - 1).bit_length() + 1) // 2)
    while True:
        left, right = divmod(index, 1 << half_bits)
        for turn in range(4):
            left, right = (
                right,
                (left + int.from_bytes(random_bytes(8, *key, turn, right))) % (1 << half_bits),
            )
        index = left << half_bits | right
        if index < length:
            return index
