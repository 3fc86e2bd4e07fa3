"""A source of rows of random tokens, for benchmarks."""

from collections.abc import Iterator

import numpy as np

from outsize.errors import InputError
from outsize.train.data.documents import Tokens
from outsize.train.data.rng import random_bytes
from outsize.train.data.source import ROWS_PER_BUNDLE, Bundle
from outsize.utils.integers import ceil_div

_WORD = np.dtype("<u4")


class SyntheticSource:
    """A `DataSource` of `num_rows` rows, each of which depends only on the seed and its number."""

    def __init__(self, num_rows: int, *, vocabulary_size: int, seq_len: int, seed: int) -> None:
        if num_rows < 1:
            raise InputError(f"Synthetic data needs at least 1 row, not {num_rows}.")
        self._num_rows = num_rows
        self._vocabulary_size = vocabulary_size
        self._seq_len = seq_len
        self._seed = seed
        self.num_parts = ceil_div(num_rows, ROWS_PER_BUNDLE)
        self.num_bundles = self.num_parts
        self.held_bytes = 0

    def bundles(self, part: int) -> Iterator[Bundle]:
        """Yield the one bundle of a part."""
        start = part * ROWS_PER_BUNDLE
        stop = min(start + ROWS_PER_BUNDLE, self._num_rows)
        yield map(self._row, range(start, stop))

    def identity(self) -> str:
        """Return the settings that decide the rows."""
        return f"synthetic {self._num_rows} {self._vocabulary_size} {self._seed}"

    def _row(self, number: int) -> Tokens:
        data = random_bytes(_WORD.itemsize * self._seq_len, "synthetic", self._seed, number)
        words = np.frombuffer(data, _WORD)
        return np.array(words % self._vocabulary_size, np.int32)
