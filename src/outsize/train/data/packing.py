"""Turns a bundle's documents into rows of tokens."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

import numpy as np

from outsize.errors import InputError
from outsize.inference.tokenizer.tokenizer import Tokenizer
from outsize.train.data.source import Bundle, Conversation, InvalidRecord, TextDocument, Tokens
from outsize.utils.text_files import SURROGATE


class RowPacker:
    def __init__(
        self, tokenizer: Tokenizer, vocabulary_size: int, seq_len: int, warn: Callable[[str], None]
    ) -> None:
        self._tokenizer, self._vocabulary_size, self._seq_len, self._warn = (
            tokenizer,
            vocabulary_size,
            seq_len,
            warn,
        )
        eos_id = tokenizer.eos_id
        self._padding = ~(eos_id if eos_id is not None and eos_id < vocabulary_size else 0)

    def rows(self, bundle: Bundle, skip: Callable[[InvalidRecord], None]) -> Iterator[Tokens]:
        last = self._padding
        for tokens in self._cut(self._runs(bundle, skip)):
            # Nothing predicts a row's first token, so one that is alone with a loss needs the token before it.
            kept = tokens if max(tokens[1:], default=-1) >= 0 else [min(last, ~last), tokens[0]]
            last = tokens[-1]
            if max(kept[1:]) < 0:
                continue
            if (highest := max(max(kept), ~min(kept))) >= self._vocabulary_size:
                raise InputError(
                    f"The data has token {highest:,}, and the model has {self._vocabulary_size:,}. "
                    "Is the tokenizer its own?"
                )
            yield np.array(kept + [self._padding] * (self._seq_len - len(kept)), np.int32)

    def _cut(self, runs: Iterable[tuple[Iterable[int], bool]]) -> Iterator[list[int]]:
        row: list[int] = []
        for run, keep_whole in runs:
            tokens = iter(run)
            if keep_whole:
                head = list(islice(tokens, self._seq_len + 1))
                if len(head) > self._seq_len:
                    self._warn(
                        f"Some conversations are longer than a row of {self._seq_len:,} tokens. They are cut into "
                        "several rows, and those with none of the assistant's tokens are left out."
                    )
                if row and len(row) + len(head) > self._seq_len:
                    yield row
                    row = []
                tokens = chain(head, tokens)
            while len(row := row + list(islice(tokens, self._seq_len - len(row)))) == self._seq_len:
                yield row
                row = []
        yield from [row] if row else []

    def _runs(
        self, bundle: Bundle, skip: Callable[[InvalidRecord], None]
    ) -> Iterator[tuple[Iterable[int], bool]]:
        for document in bundle:
            if isinstance(document, InvalidRecord):
                skip(document)
            elif isinstance(document, TextDocument):
                if SURROGATE.search(document.text):
                    skip(
                        InvalidRecord(
                            "It is not valid Unicode. Save the file as UTF-8.", document.place
                        )
                    )
                    document = document._replace(text="")
                if not (document.starts and document.ends) or (
                    document.text and not document.text.isspace()
                ):
                    yield self._text(document), False
            elif isinstance(document, Conversation):
                self._tokenizer.require_chat_template()
                pairs = self._tokenizer.encode_conversation(document.messages, document.tools)
                try:
                    first = list(islice(pairs, 1))
                except InputError as error:
                    skip(InvalidRecord(str(error), document.place))
                else:
                    yield (
                        (token if has_loss else ~token for token, has_loss in chain(first, pairs)),
                        True,
                    )
            else:
                yield document.tolist(), False

    def _text(self, document: TextDocument) -> Iterator[int]:
        token, eos_id = None, self._tokenizer.eos_id
        for token in self._tokenizer.encode_stream([document.text], starts=document.starts):
            yield token
        if document.ends and eos_id is not None and token != eos_id:
            yield eos_id
