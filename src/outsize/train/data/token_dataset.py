"""Training data as an endless stream of shuffled rows that can be continued from any of them.

Checkpoints store a position in this stream, so whatever decides its order, in any module here, is a file format.
"""

import hashlib
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from outsize.errors import InputError
from outsize.inference.tokenizer.tokenizer import Tokenizer
from outsize.train.data.factory import open_source
from outsize.train.data.packing import RowPacker
from outsize.train.data.rng import fraction, shuffled
from outsize.train.data.skips import Skips
from outsize.train.data.source import Tokens
from outsize.utils.reporter import Advance, Reporter
from outsize.utils.units import MiB

NO_LOSS = -100
_WINDOW_TOKENS = 2**20
_FEWEST_WINDOW_ROWS = 16
_FEWEST_VALIDATION_BUNDLES = 16
_PACKING_BYTES_PER_TOKEN = 160  # a few rows as Python's lists, and as tensors
_TOKENIZER_BYTES = 7 * MiB  # one passage, and the cache of words


class TokenRow(NamedTuple):
    input_ids: torch.Tensor
    labels: torch.Tensor
    """Not shifted, and -100 where there is no loss."""


class _Cursor(NamedTuple):
    part: int = 0
    """In the epoch's order."""
    bundle: int = 0
    row: int = 0


class ShuffledRows(Iterator[TokenRow]):
    """Fills a window with the epoch's next rows, and gives them out shuffled."""

    def __init__(
        self,
        read: Callable[[int, _Cursor], Iterator[tuple[_Cursor, Tokens]]],
        window: Tokens,
        seed: int,
        position: Any,
    ) -> None:
        position = [0] * 5 if position is None else position
        if (
            not isinstance(position, list | tuple)
            or [type(n) is int and n >= 0 for n in position] != [True] * 5
        ):
            raise InputError(f"The saved position in the data is damaged: {position!r}.")
        self._read, self._window, self._seed = read, window, seed
        self._epoch, self._start = position[0], _Cursor(*position[1:4])
        self._stream = read(self._epoch, self._start)
        self._fill()
        self._num_taken = position[4]

    @property
    def position(self) -> Any:
        """The epoch, the part, bundle and row that the window starts with, and how many rows it has given out."""
        return [self._epoch, *self._start, self._num_taken]

    def __next__(self) -> TokenRow:
        if self._num_taken >= self._num_rows:
            self._fill()
        at = shuffled(
            self._num_taken, self._num_rows, "window", self._seed, self._epoch, *self._start
        )
        self._num_taken += 1
        return _row_of(self._window[at])

    def _fill(self) -> None:
        self._num_rows = self._num_taken = 0
        for cursor, tokens in islice(self._stream, len(self._window)):
            self._start = self._start if self._num_rows else cursor
            self._window[self._num_rows] = tokens
            self._num_rows += 1
        if not self._num_rows:
            self._epoch += 1
            self._stream = self._read(self._epoch, _Cursor())
            self._fill()


class TokenDataset:
    """`source` is a path, a hub dataset's id, or a number of synthetic rows. `validation` is the share held out."""

    def __init__(
        self,
        source: str | Path | int,
        tokenizer: Tokenizer,
        vocabulary_size: int,
        *,
        seq_len: int,
        seed: int,
        validation: float,
        reporter: Reporter,
    ) -> None:
        if seq_len < 2:
            raise InputError(f"A row needs at least 2 tokens, not {seq_len}.")
        if not 0 <= validation < 1:
            raise InputError(
                f"The share held out for validation must be at least 0 and below 1, not {validation}."
            )
        self._name, self._seed, self._validation, self._reporter = (
            str(source),
            seed,
            validation,
            reporter,
        )
        self._source = open_source(source, vocabulary_size, seq_len, seed, reporter)
        self._skips = Skips(reporter)
        self._packer = RowPacker(tokenizer, vocabulary_size, seq_len, self._skips.warn_once)
        self._window_shape = max(_FEWEST_WINDOW_ROWS, _WINDOW_TOKENS // seq_len), seq_len
        self._num_rows: int | None = None
        # Held-out rows come from few bundles, so that finding them does not mean tokenizing everything.
        self._share_of_bundles = min(
            1, max(4 * validation, _FEWEST_VALIDATION_BUNDLES / self._source.num_bundles)
        )
        self.held_bytes: int = (4 * self._window_shape[0] + _PACKING_BYTES_PER_TOKEN) * seq_len
        """The most RAM that one `rows()` and one `validation_rows()` take together."""
        self.held_bytes += self._source.held_bytes + (
            0 if isinstance(source, int) else _TOKENIZER_BYTES
        )
        tokenizer.warm_up()

    def identity(self) -> str:
        return hashlib.sha256(self._source.identity().encode()).hexdigest()[:32]

    def count(self) -> int:
        """The training rows in every epoch. The first call reads all the data."""
        if self._num_rows is None:
            with self._reporter.progress(
                "Counting rows", self._source.num_parts, "parts"
            ) as advance:
                self._num_rows = sum(1 for _ in self._epoch(0, _Cursor(), advance))
        return self._num_rows

    def rows(self, position: Any = None) -> ShuffledRows:
        return ShuffledRows(
            self._epoch, np.empty(self._window_shape, np.int32), self._seed, position
        )

    def validation_rows(self, most: int) -> Iterator[TokenRow]:
        """They do not depend on the seed, so runs can be compared."""
        return map(_row_of, islice(self._held_out(), most if self._validation else 0))

    def _epoch(
        self, epoch: int, start: _Cursor, advance: Advance = lambda amount: None
    ) -> Iterator[tuple[_Cursor, Tokens]]:
        num_parts, tally, has_rows = self._source.num_parts, self._skips.tally(), False
        for rank in range(start.part, num_parts):
            part = shuffled(rank, num_parts, "parts", self._seed, epoch)
            for number, bundle in enumerate(self._source.bundles(part)):
                if (rank, number) < start[:2]:
                    continue
                held_out = self._held_out_rows(part, number)
                for row, tokens in enumerate(self._packer.rows(bundle, tally)):
                    if (rank, number, row) >= start and not (held_out and held_out(row)):
                        has_rows = True
                        yield _Cursor(rank, number, row), tokens
            advance(1)
        if start == _Cursor():
            if not has_rows:
                raise InputError(
                    f"{self._name} has nothing to train on. {self._skips.first}".strip()
                )
            tally.finish()

    def _held_out(self) -> Iterator[Tokens]:
        for rank in range(self._source.num_parts):
            part = shuffled(rank, self._source.num_parts, "validation")
            for number, bundle in enumerate(self._source.bundles(part)):
                if held_out := self._held_out_rows(part, number):
                    rows = self._packer.rows(bundle, self._skips.report)
                    yield from (tokens for row, tokens in enumerate(rows) if held_out(row))

    def _held_out_rows(self, part: int, bundle: int) -> Callable[[int], bool] | None:
        """Evenly spaced rows of some bundles. In small data never a bundle's first, which may be the only one."""
        if fraction("bundle", part, bundle) >= self._share_of_bundles:
            return None
        share, phase = self._validation / self._share_of_bundles, fraction("phase", part, bundle)
        first = int(self._source.num_bundles <= _FEWEST_VALIDATION_BUNDLES)
        return lambda row: row >= first and (phase + row * share) % 1 < share


def _row_of(tokens: Tokens) -> TokenRow:
    wide = tokens.astype(np.int64)
    return TokenRow(
        torch.from_numpy(np.maximum(wide, ~wide)),
        torch.from_numpy(np.where(wide < 0, NO_LOSS, wide)),
    )
