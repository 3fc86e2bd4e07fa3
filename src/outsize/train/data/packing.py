"""Tokenizes the documents of a bundle, and packs them into rows of equal length.

Throughout, a token that has no loss is written as `~id`, which is negative.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from outsize.errors import InputError
from outsize.inference.tokenizer.tokenizer import Tokenizer
from outsize.train.data.documents import Conversation, InvalidRecord, TextDocument, Tokens
from outsize.train.data.source import Bundle
from outsize.utils.text_files import SURROGATE

OnSkip = Callable[[InvalidRecord], None]
"""Is told of each record that cannot be used."""


class _TokenizedDocument(NamedTuple):
    tokens: Iterable[int]
    keep_whole: bool
    """Whether it starts a new row if it does not fit in the rest of the current one."""


class RowPacker:
    """Packs documents into rows of `seq_len` tokens.

    Texts run on from one row into the next. A conversation is split only if it is longer than a
    row, and `warn` is then called.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        vocabulary_size: int,
        seq_len: int,
        warn: Callable[[str], None],
    ) -> None:
        self._tokenizer = tokenizer
        self._vocabulary_size = vocabulary_size
        self._seq_len = seq_len
        self._warn = warn
        eos_id = tokenizer.eos_id
        pad_id = eos_id if eos_id is not None and eos_id < vocabulary_size else 0
        self._padding = ~pad_id

    def rows(self, bundle: Bundle, on_skip: OnSkip) -> Iterator[Tokens]:
        """Yield the padded rows of a bundle. Rows with nothing to learn are left out."""
        previous_token = self._padding
        for tokens in self._cut_into_rows(self._tokenize_bundle(bundle, on_skip)):
            if _has_loss_after_first(tokens):
                yield self._check_and_pad(tokens)
            elif tokens[0] >= 0:
                # Nothing predicts a row's first token. If it alone has a loss, it gets a row of its
                # own after the token that came before it.
                yield self._check_and_pad([_without_loss(previous_token), tokens[0]])
            previous_token = tokens[-1]

    def _check_and_pad(self, tokens: list[int]) -> Tokens:
        highest_id = max(max(tokens), ~min(tokens))
        if highest_id >= self._vocabulary_size:
            raise InputError(
                f"The data has token {highest_id:,}, and the model has {self._vocabulary_size:,}. "
                "Is the tokenizer its own?"
            )
        padding = [self._padding] * (self._seq_len - len(tokens))
        return np.array(tokens + padding, np.int32)

    def _cut_into_rows(self, documents: Iterable[_TokenizedDocument]) -> Iterator[list[int]]:
        """Yield rows of at most `seq_len` tokens, without reading far ahead in any document."""
        row: list[int] = []
        for document in documents:
            tokens = iter(document.tokens)
            if document.keep_whole:
                head = list(islice(tokens, self._seq_len + 1))
                if len(head) > self._seq_len:
                    self._warn_of_long_conversation()
                if row and len(row) + len(head) > self._seq_len:
                    yield row
                    row = []
                tokens = chain(head, tokens)
            row.extend(islice(tokens, self._seq_len - len(row)))
            while len(row) == self._seq_len:
                yield row
                row = list(islice(tokens, self._seq_len))
        if row:
            yield row

    def _warn_of_long_conversation(self) -> None:
        self._warn(
            f"Some conversations are longer than a row of {self._seq_len:,} tokens. They are cut "
            "into several rows, and those with none of the assistant's tokens are left out."
        )

    def _tokenize_bundle(self, bundle: Bundle, on_skip: OnSkip) -> Iterator[_TokenizedDocument]:
        for document in bundle:
            if isinstance(document, InvalidRecord):
                on_skip(document)
            elif isinstance(document, TextDocument):
                yield _TokenizedDocument(self._text_tokens(document, on_skip), keep_whole=False)
            elif isinstance(document, Conversation):
                tokens = self._conversation_tokens(document, on_skip)
                yield _TokenizedDocument(tokens, keep_whole=True)
            else:
                yield _TokenizedDocument(document.tolist(), keep_whole=False)

    def _text_tokens(self, document: TextDocument, on_skip: OnSkip) -> Iterator[int]:
        """Yield a text's tokens, and an end-of-sequence token where the text ends."""
        if SURROGATE.search(document.text):
            problem = "It is not valid Unicode. Save the file as UTF-8."
            on_skip(InvalidRecord(problem, document.location))
            # A passage that is dropped may still have to end the text that it belongs to.
            document = replace(document, text="")
        is_whole_text = document.starts_text and document.ends_text
        is_blank = not document.text or document.text.isspace()
        if is_whole_text and is_blank:
            return

        token = None
        tokens = self._tokenizer.encode_stream([document.text], starts_text=document.starts_text)
        for token in tokens:
            yield token
        eos_id = self._tokenizer.eos_id
        if document.ends_text and eos_id is not None and token != eos_id:
            yield eos_id

    def _conversation_tokens(self, document: Conversation, on_skip: OnSkip) -> Iterator[int]:
        """Yield a conversation's tokens, with a loss on the assistant's."""
        self._tokenizer.template.require()
        pairs = self._tokenizer.encode_conversation(document.messages, document.tools)
        try:
            # Taking the first token runs the template, which may refuse these messages.
            first_pair = list(islice(pairs, 1))
        except InputError as error:
            on_skip(InvalidRecord(str(error), document.location))
            return
        for token, has_loss in chain(first_pair, pairs):
            yield token if has_loss else ~token


def _has_loss_after_first(tokens: list[int]) -> bool:
    return max(tokens[1:], default=-1) >= 0


def _without_loss(token: int) -> int:
    return ~token if token >= 0 else token
