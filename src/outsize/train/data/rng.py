"""Random choices that depend only on a key, and so need no state.

They come from a hash, so that no library's release can change the order that a checkpoint relies
on. A key is any number of integers and strings.
"""

import hashlib

_FRACTION_BYTES = 6  # A float holds this many exactly.
_FEISTEL_ROUNDS = 4
_ROUND_BYTES = 8
_MIN_HALF_BITS = 2


def random_bytes(num_bytes: int, *key: int | str) -> bytes:
    """Return the first `num_bytes` of the key's random stream."""
    text = " ".join(map(str, key))
    return hashlib.shake_128(text.encode()).digest(num_bytes)


def random_fraction(*key: int | str) -> float:
    """Return the key's number in [0, 1)."""
    return int.from_bytes(random_bytes(_FRACTION_BYTES, *key)) / (1 << 8 * _FRACTION_BYTES)


def shuffled_index(index: int, length: int, *key: int | str) -> int:
    """Return item `index` of the key's permutation of `range(length)`, without building it.

    A Feistel network permutes the integers of an even number of bits. It is applied again until its
    result is in range.
    """
    num_bits = (length - 1).bit_length()
    half_range = 1 << max(_MIN_HALF_BITS, (num_bits + 1) // 2)
    while True:
        left, right = divmod(index, half_range)
        for round_index in range(_FEISTEL_ROUNDS):
            noise = int.from_bytes(random_bytes(_ROUND_BYTES, *key, round_index, right))
            left, right = right, (left + noise) % half_range
        index = left * half_range + right
        if index < length:
            return index
