"""Rows of random tokens, for benchmarks."""

from collections.abc import Iterator

import numpy as np

from outsize.errors import InputError
from outsize.train.data.rng import random_bytes
from outsize.train.data.source import ROWS_PER_BUNDLE, Bundle, Tokens


class SyntheticSource:
    held_bytes = 0

    def __init__(self, num_rows: int, vocabulary_size: int, seq_len: int, seed: int) -> None:
        if num_rows < 1:
            raise InputError(f"Synthetic data needs at least 1 row, not {num_rows}.")
        self._num_rows, self._vocabulary_size, self._seq_len, self._seed = (
            num_rows,
            vocabulary_size,
            seq_len,
            seed,
        )
        self.num_parts = self.num_bundles = -(-num_rows // ROWS_PER_BUNDLE)

    def bundles(self, part: int) -> Iterator[Bundle]:
        yield map(self._row, range(self._num_rows)[part * ROWS_PER_BUNDLE :][:ROWS_PER_BUNDLE])

    def identity(self) -> str:
        return f"synthetic {self._num_rows} {self._vocabulary_size} {self._seed}"

    def _row(self, number: int) -> Tokens:
        words = np.frombuffer(
            random_bytes(4 * self._seq_len, "synthetic", self._seed, number), "<u4"
        )
        return np.array(words % self._vocabulary_size, np.int32)
