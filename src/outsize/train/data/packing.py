"""Packs the documents of a bundle into rows of equal length.

Throughout, a token that has no loss is written as `~id`, which is negative.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from outsize.errors import InputError
from outsize.train.data.documents import Document, InvalidRecord, TextDocument, Tokens
from outsize.train.data.encoding import DocumentEncoder, Example, token_ids
from outsize.train.data.source import Bundle

OnDocument = Callable[[Document, Example | InvalidRecord], None]
"""Is told what became of each document."""


class RowPacker:
    """Packs documents into rows of `seq_len` tokens.

    Texts run on from one row into the next. Any other example is split only if it is longer than a
    row. A preference pair gets two rows to itself, which are given out end to end as one.
    """

    def __init__(
        self, encoder: DocumentEncoder, *, eos_id: int | None, vocabulary_size: int, seq_len: int
    ) -> None:
        self._encoder = encoder
        self._vocabulary_size = vocabulary_size
        self._seq_len = seq_len
        pad_id = eos_id if eos_id is not None and eos_id < vocabulary_size else 0
        self._padding = ~pad_id

    def rows(self, bundle: Bundle, on_document: OnDocument) -> Iterator[Tokens]:
        """Yield the padded rows of a bundle. Rows with nothing to learn are left out."""
        previous_token = self._padding
        for tokens in self._cut_into_rows(self._encode(bundle, on_document)):
            if tokens[1:].max(initial=-1) >= 0:
                yield self._check_and_pad(tokens)
            elif tokens[0] >= 0:
                # Nothing predicts a row's first token. If it alone has a loss, it gets a row of its
                # own after the token that came before it.
                context = min(previous_token, ~previous_token)
                yield self._check_and_pad(np.array([context, tokens[0]], np.int32))
            previous_token = int(tokens[-1])

    def pairs(self, bundle: Bundle, on_document: OnDocument) -> Iterator[Tokens]:
        """Yield the chosen and the rejected row of each preference pair, end to end."""
        for example in self._encode(bundle, on_document):
            if example.rejected_tokens is not None:
                rows = map(self._check_and_pad, (example.tokens, example.rejected_tokens))
                yield np.concatenate(list(rows))

    def _encode(self, bundle: Bundle, on_document: OnDocument) -> Iterator[Example]:
        for document in bundle:
            result = self._encoder.encode(document)
            on_document(document, result)
            if isinstance(result, InvalidRecord) and isinstance(document, TextDocument):
                # A passage that is dropped may still have to end the text that it belongs to.
                result = self._encoder.encode(replace(document, text=""))
            if isinstance(result, Example):
                yield result

    def _check_and_pad(self, tokens: Tokens) -> Tokens:
        highest_id = token_ids(tokens).max()
        if highest_id >= self._vocabulary_size:
            raise InputError(
                f"The data has token {highest_id:,}, and the model has {self._vocabulary_size:,}. "
                "Is the tokenizer its own?"
            )
        row = np.full(self._seq_len, self._padding, np.int32)
        row[: len(tokens)] = tokens
        return row

    def _cut_into_rows(self, examples: Iterable[Example]) -> Iterator[Tokens]:
        """Yield rows of at most `seq_len` tokens."""
        row = np.empty(0, np.int32)
        for example in examples:
            fits = len(row) + len(example.tokens) <= self._seq_len
            if len(row) and not fits and not example.is_text:
                yield row
                row = row[:0]
            row = np.concatenate([row, example.tokens])
            while len(row) >= self._seq_len:
                yield row[: self._seq_len]
                row = row[self._seq_len :]
        if len(row):
            yield row
