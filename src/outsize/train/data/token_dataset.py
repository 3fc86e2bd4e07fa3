"""Training data as an endless stream of shuffled rows, which can be resumed at any row.

Rows are shuffled twice. Each epoch reads the source's parts in another order. The rows then fill a
window, and are given out from it in a random order.

Checkpoints store a position in this stream. So whatever decides its order, in any module of this
package, is a file format, whose version is `DataRules.version`. That includes the strings in the
keys of random choices.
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
from outsize.train.data.documents import Document, InvalidRecord, Tokens
from outsize.train.data.encoding import DocumentEncoder, Example
from outsize.train.data.factory import open_source
from outsize.train.data.packing import RowPacker
from outsize.train.data.rng import shuffled_index
from outsize.train.data.shapes import DataRules
from outsize.train.data.survey import Survey, survey_data
from outsize.train.data.tally import DataWarnings, Tally
from outsize.train.data.validation import ValidationSplit
from outsize.utils.reporter import Advance, Reporter
from outsize.utils.units import MiB

NO_LOSS = -100
"""The label of a token that has no loss, as in transformers."""

_WINDOW_TOKENS = 2**20
_MIN_WINDOW_ROWS = 16
_WINDOW_BYTES_PER_TOKEN = 4
_PACKING_BYTES_PER_TOKEN = 160  # A few rows are held as Python's lists and as tensors.
_TOKENIZER_BYTES = 7 * MiB  # The tokenizer holds one passage, and its cache of words.
_POSITION_LENGTH = 5


class TokenRow(NamedTuple):
    """One row of a training batch. Both tensors are int64, of shape [seq_len].

    A preference pair is its two rows end to end.
    """

    input_ids: torch.Tensor
    labels: torch.Tensor
    """The same ids, not shifted, with `NO_LOSS` where there is no loss."""


class _EpochPosition(NamedTuple):
    """Where a row is in an epoch. Positions compare in the order of reading."""

    parts_read: int = 0
    """The number of parts before the row's, in the epoch's shuffled order."""
    bundle: int = 0
    row: int = 0


_EpochReader = Callable[[int, _EpochPosition], Iterator[tuple[_EpochPosition, Tokens]]]
"""Yields the rows of an epoch from a cursor on, each with its own cursor."""


class ShuffledRows(Iterator[TokenRow]):
    """An endless iterator that fills `window` with an epoch's next rows, and shuffles them.

    It starts at a `position` that another gave, or with None at the beginning.
    """

    def __init__(self, read_epoch: _EpochReader, window: Tokens, seed: int, position: Any) -> None:
        self._read_epoch = read_epoch
        self._window = window  # [max rows, seq_len]
        self._seed = seed
        self._epoch, self._window_start, num_taken = _parse_position(position)
        self._upcoming = read_epoch(self._epoch, self._window_start)
        self._num_rows = 0
        self._fill_window()
        self._num_taken = num_taken

    @property
    def position(self) -> list[int]:
        """The epoch, the three numbers of the window's first row, and the rows taken from it."""
        return [self._epoch, *self._window_start, self._num_taken]

    def __next__(self) -> TokenRow:
        if self._num_taken >= self._num_rows:
            self._num_taken = 0
            self._fill_window()
        key = ("window", self._seed, self._epoch, *self._window_start)
        index = shuffled_index(self._num_taken, self._num_rows, *key)
        self._num_taken += 1
        return _to_token_row(self._window[index])

    def _fill_window(self) -> None:
        """Read the next rows into the window. It never holds rows of two epochs."""
        self._num_rows = 0
        for cursor, tokens in islice(self._upcoming, len(self._window)):
            if self._num_rows == 0:
                self._window_start = cursor
            self._window[self._num_rows] = tokens
            self._num_rows += 1
        if self._num_rows == 0:
            self._epoch += 1
            self._upcoming = self._read_epoch(self._epoch, _EpochPosition())
            self._fill_window()


class TokenDataset:
    """Training and validation rows of `seq_len` tokens, which are tokenized as they are read.

    `source` is a path, a hub dataset's id, or a number of synthetic rows. `validation` is the share
    of the rows that is held out.
    """

    def __init__(
        self,
        source: str | Path | int,
        tokenizer: Tokenizer,
        vocabulary_size: int,
        rules: DataRules,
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
                "The share held out for validation must be at least 0 and below 1, "
                f"not {validation}."
            )
        self._name = str(source)
        self._seed = seed
        self._reporter = reporter
        self._source = open_source(
            source,
            rules,
            vocabulary_size=vocabulary_size,
            seq_len=seq_len,
            seed=seed,
            reporter=reporter,
        )
        self._validation = ValidationSplit(validation, self._source.num_bundles)
        self._rules = rules
        self._warnings = DataWarnings(reporter)
        self._encoder = DocumentEncoder(
            tokenizer, rules, vocabulary_size=vocabulary_size, seq_len=seq_len
        )
        packer = RowPacker(
            self._encoder, eos_id=tokenizer.eos_id, vocabulary_size=vocabulary_size, seq_len=seq_len
        )
        self._pack = packer.pairs if rules.takes_pairs else packer.rows
        row_tokens = 2 * seq_len if rules.takes_pairs else seq_len
        window_rows = max(_MIN_WINDOW_ROWS, _WINDOW_TOKENS // row_tokens)
        self._window_shape = (window_rows, row_tokens)
        self._num_rows: int | None = None

        window_bytes = _WINDOW_BYTES_PER_TOKEN * window_rows * row_tokens
        packing_bytes = _PACKING_BYTES_PER_TOKEN * row_tokens
        tokenizer_bytes = 0 if isinstance(source, int) else _TOKENIZER_BYTES
        self.held_bytes = window_bytes + packing_bytes + tokenizer_bytes + self._source.held_bytes
        """The most RAM that one iterator each of `rows` and `validation_rows` take together."""
        tokenizer.warm_up()

    def identity(self) -> str:
        """Return a digest that follows the data's content, and not where it is stored."""
        return hashlib.sha256(self._source.identity().encode()).hexdigest()[:32]

    def survey(self, num_examples: int = 0) -> Survey:
        """Read the data from its start, and return its counts and its first examples."""
        with self._reporter.phase("Checking the data"):
            return survey_data(
                self._source, self._name, self._encoder, self._warnings, num_examples
            )

    def count(self) -> int:
        """Return the number of training rows in an epoch.

        The first call reads all the data, and raises `InputError` if too much of it is unusable.
        """
        if self._num_rows is None:
            num_parts = self._source.num_parts
            tally = Tally(self._name)
            with self._reporter.progress("Counting rows", num_parts, "parts") as advance:
                num_rows = sum(1 for _ in self._read_epoch(0, _EpochPosition(), advance, tally))
            if self._rules.version > 1:
                tally.require_usable()
            self._num_rows = num_rows
        return self._num_rows

    def rows(self, position: Any = None) -> ShuffledRows:
        """Return the training rows without end, from the start or from a saved `position`."""
        window = np.empty(self._window_shape, np.int32)
        return ShuffledRows(self._read_epoch, window, self._seed, position)

    def validation_rows(self, max_num_rows: int) -> Iterator[TokenRow]:
        """Return the first held-out rows. No seed affects them, so that runs can be compared."""
        if self._validation.share == 0:
            return iter(())
        return map(_to_token_row, islice(self._read_held_out(), max_num_rows))

    def _read_epoch(
        self,
        epoch: int,
        start: _EpochPosition,
        advance: Advance = lambda amount: None,
        tally: Tally | None = None,
    ) -> Iterator[tuple[_EpochPosition, Tokens]]:
        """Yield an epoch's training rows from `start` on. `advance` is called after each part."""
        num_parts = self._source.num_parts
        counts = tally or Tally(self._name)

        def on_document(document: Document, result: Example | InvalidRecord) -> None:
            counts.add(document, result)
            self._warnings.report(document, result)

        has_rows = False
        for parts_read in range(start.parts_read, num_parts):
            part = shuffled_index(parts_read, num_parts, "parts", self._seed, epoch)
            for bundle_index, bundle in enumerate(self._source.bundles(part)):
                if parts_read == start.parts_read and bundle_index < start.bundle:
                    continue  # A bundle that is passed over is not tokenized.
                held_out = self._validation.rows_of(part, bundle_index)
                for row_index, tokens in enumerate(self._pack(bundle, on_document)):
                    cursor = _EpochPosition(parts_read, bundle_index, row_index)
                    is_held_out = held_out is not None and row_index in held_out
                    if cursor >= start and not is_held_out:
                        has_rows = True
                        yield cursor, tokens
            advance(1)

        has_read_everything = start == _EpochPosition()
        if has_read_everything:
            if not has_rows:
                raise counts.nothing_to_train_on()
            self._warnings.report_total(counts)

    def _read_held_out(self) -> Iterator[Tokens]:
        num_parts = self._source.num_parts
        for parts_read in range(num_parts):
            part = shuffled_index(parts_read, num_parts, "validation")
            for bundle_index, bundle in enumerate(self._source.bundles(part)):
                held_out = self._validation.rows_of(part, bundle_index)
                if held_out is None:
                    continue
                rows = self._pack(bundle, self._warnings.report)
                for row_index, tokens in enumerate(rows):
                    if row_index in held_out:
                        yield tokens


def _parse_position(position: Any) -> tuple[int, _EpochPosition, int]:
    """Return the epoch, the cursor of the window's first row, and the rows taken from it."""
    if position is None:
        return 0, _EpochPosition(), 0
    is_valid = (
        isinstance(position, list | tuple)
        and len(position) == _POSITION_LENGTH
        and all(type(number) is int and number >= 0 for number in position)
    )
    if not is_valid:
        raise InputError(f"The saved position in the data is damaged: {position!r}.")
    epoch, parts_read, bundle, row, num_taken = position
    return epoch, _EpochPosition(parts_read, bundle, row), num_taken


def _to_token_row(tokens: Tokens) -> TokenRow:
    """Split packed tokens, in which `~id` marks a token with no loss, into ids and labels."""
    packed = tokens.astype(np.int64)
    has_loss = packed >= 0
    return TokenRow(
        input_ids=torch.from_numpy(np.where(has_loss, packed, ~packed)),
        labels=torch.from_numpy(np.where(has_loss, packed, NO_LOSS)),
    )
