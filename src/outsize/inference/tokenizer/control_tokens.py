"""Keeps a control token that a message spells out, such as `<|im_end|>`, as plain text.

Otherwise a quoted file could end a turn. transformers marks such spellings before the template is
rendered, and encodes what is marked as ordinary text.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

_START_MARK, _END_MARK = mark_control_tokens("|", re.compile(r"\|")).split("|")
_MARKED = re.compile(f"({_START_MARK}[^{_START_MARK}{_END_MARK}]*{_END_MARK})")
_MARKS = re.compile(f"[{_START_MARK}{_END_MARK}]")


class ControlTokens:
    """The special tokens of a transformers tokenizer, and the added ones that its template uses."""

    def __init__(self, backend: Any, template_source: str) -> None:
        self._backend = backend
        self._template_source = template_source

    def mark(self, value: Any, *, except_for: Collection[str] = ()) -> Any:
        """Return a copy of a message, or of any JSON value, with its control tokens marked."""
        spelled = {token for text in _texts_in(value) for token in self._pattern.findall(text)}
        tokens = [token for token in spelled.difference(except_for) if self._can_be_text(token)]
        return mark_control_tokens(value, _any_of(tokens))

    def encode(self, text: str) -> list[int]:
        """Return the token ids of a rendered conversation that has marks in it."""
        return encode_marked_chat(self._backend, text)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return _any_of(
            [
                added.content
                for added in self._backend.added_tokens_decoder.values()
                if added.content.strip()
                and (added.special or added.content in self._template_source)
            ]
        )

    def _can_be_text(self, token: str) -> bool:
        """Return False for a token that the vocabulary has no other way to spell."""
        try:
            self.encode(f"{_START_MARK}{token}{_END_MARK}")
        except ValueError:
            return False
        return True


def has_marks(text: str) -> bool:
    """Return whether a rendered conversation spells out a control token."""
    return _MARKS.search(text) is not None


def split_at_marks(text: str) -> list[str]:
    """Return the pieces of a rendered conversation. Every second one is a marked token."""
    return _MARKED.split(text)


def _any_of(tokens: Collection[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(item)
