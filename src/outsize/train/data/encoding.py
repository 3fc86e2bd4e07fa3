"""Tokenizes one document, and marks the tokens that are learned.

Throughout, a token that has no loss is written as `~id`, which is negative.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from outsize.errors import InputError
from outsize.inference.chat.chat_prompt import ChatRenderer
from outsize.inference.tokenizer.tokenizer import Tokenizer
from outsize.train.data.documents import (
    Completion,
    Conversation,
    Document,
    InvalidRecord,
    PreferencePair,
    TextDocument,
    Tokens,
)
from outsize.train.data.shapes import DataRules
from outsize.utils.text_files import KEPT_NUL, SURROGATE

_PROBE_CHARACTERS = 40  # A text counts as shown if this much of its start is.
_LONG_EXAMPLE = (
    "Examples longer than a row of {seq_len:,} tokens are cut into several rows, "
    "and the rows with nothing to learn are left out. A larger --seq-len keeps them whole."
)
_LONG_PAIR = (
    "Pairs longer than a row of {seq_len:,} tokens lose the ends of their answers. "
    "A larger --seq-len keeps them whole."
)
_DROPPED_REASONING = (
    "The chat template leaves out reasoning, which is then not learned. "
    "--chat-template takes one that keeps it."
)
_PLAIN_PROMPT = (
    "A prompt and its answer as text are joined with no chat template, as in TRL. "
    "To use the template, name the prompt's column as in --fields instruction=prompt."
)


@dataclass(frozen=True, slots=True)
class Example:
    """The tokens of one document."""

    tokens: Tokens
    rejected_tokens: Tokens | None = None
    """The second row of a preference pair, whose first is `tokens`."""
    is_text: bool = False
    """Whether it runs on from one row into the next. Any other is kept in one if it fits."""
    is_cut: bool = False
    notices: tuple[str, ...] = ()
    """Sentences about anything that is lost, or that may surprise."""


class DocumentEncoder:
    """Encodes documents for rows of `seq_len` tokens."""

    def __init__(
        self, tokenizer: Tokenizer, rules: DataRules, *, vocabulary_size: int, seq_len: int
    ) -> None:
        self._tokenizer = tokenizer
        self._rules = rules
        self._vocabulary_size = vocabulary_size
        self._seq_len = seq_len

    def encode(self, document: Document) -> Example | InvalidRecord:
        """Return a document's tokens, or the reason to skip it."""
        if invalid := self.check(document):
            return invalid
        if isinstance(document, np.ndarray):
            if self._rules.takes_pairs:
                return Example(document[: self._seq_len], document[self._seq_len :])
            return Example(document, is_text=True)
        if isinstance(document, TextDocument):
            return Example(_as_tokens(self._text_tokens(document)), is_text=True)
        assert not isinstance(document, InvalidRecord)

        answer = document.chosen if isinstance(document, PreferencePair) else document
        if isinstance(answer, Conversation) and not self._tokenizer.has_chat_template:
            raise InputError(
                f"{self._tokenizer.template.model_name} has no chat template, and "
                f"{document.location()} needs one. Give it one with --chat-template FILE, "
                "or train on plain text with --fields prompt=COLUMN,completion=COLUMN."
            )
        try:
            if isinstance(document, PreferencePair):
                return self._encode_pair(document)
            tokens, notices = self._encode_answer(document)
        except InputError as error:
            return InvalidRecord(str(error), document.location)
        is_cut = len(tokens) > self._seq_len
        if is_cut:
            notices.append(_LONG_EXAMPLE.format(seq_len=self._seq_len))
        return Example(tokens, is_cut=is_cut, notices=tuple(notices))

    def check(self, document: Document) -> InvalidRecord | None:
        """Return any reason to skip a document that shows without tokenizing it."""
        if isinstance(document, InvalidRecord):
            return document
        if not isinstance(document, TextDocument):
            return None
        if self._rules.takes_pairs:
            problem = "It is plain text, and --objective dpo needs chosen and rejected answers."
        elif KEPT_NUL in document.text:
            problem = "It has a NUL character, so the file may be damaged."
        elif SURROGATE.search(document.text):
            problem = "It is not valid Unicode. Save the file as UTF-8."
        else:
            return None
        return InvalidRecord(problem, document.location)

    @cached_property
    def _renderer(self) -> ChatRenderer:
        return ChatRenderer(self._tokenizer, self._vocabulary_size, eos_ids=())

    def _text_tokens(self, document: TextDocument) -> Iterator[int]:
        """Yield a text's tokens, and an end-of-sequence token where the text ends."""
        is_whole_text = document.starts_text and document.ends_text
        if is_whole_text and not document.text.strip():
            return
        token = None
        tokens = self._tokenizer.encode_stream([document.text], starts_text=document.starts_text)
        for token in tokens:
            yield token
        eos_id = self._tokenizer.eos_id
        if document.ends_text and eos_id is not None and token != eos_id:
            yield eos_id

    def _encode_pair(self, pair: PreferencePair) -> Example:
        chosen, notices = self._encode_answer(pair.chosen)
        rejected, _ = self._encode_answer(pair.rejected)
        if isinstance(pair.chosen, Completion):
            # A token that spans the join in only one of the two is an answer's in both.
            start = min(int(np.argmax(tokens >= 0)) for tokens in (chosen, rejected))
            for tokens in (chosen, rejected):
                tokens[start:] = token_ids(tokens[start:])

        is_cut = max(len(chosen), len(rejected)) > self._seq_len
        chosen, rejected = chosen[: self._seq_len], rejected[: self._seq_len]
        if np.array_equal(chosen, rejected) or min(chosen.max(), rejected.max()) < 0:
            advice = " Raise --seq-len." if is_cut else ""
            raise InputError(
                f"Its answers do not differ within a row of {self._seq_len:,} tokens.{advice}"
            )
        if is_cut:
            notices.append(_LONG_PAIR.format(seq_len=self._seq_len))
        return Example(chosen, rejected, is_cut=is_cut, notices=tuple(notices))

    def _encode_answer(self, document: Conversation | Completion) -> tuple[Tokens, list[str]]:
        """Return the tokens of a prompt with its answer, and any notices about them."""
        if isinstance(document, Completion):
            notices = [_PLAIN_PROMPT] if self._tokenizer.has_chat_template else []
            return self._completion_tokens(document), notices
        pairs = self._renderer.encode_for_training(
            document.messages,
            document.tools,
            options=document.template_options,
            masks_as_trl=self._rules.version > 1,
        )
        tokens = _as_tokens(token if has_loss else ~token for token, has_loss in pairs)
        if tokens.max(initial=-1) < 0:
            raise InputError("The chat template leaves out its answer.")
        return tokens, self._check_what_is_shown(document, tokens)

    def _completion_tokens(self, document: Completion) -> Tokens:
        whole = TextDocument(document.prompt + document.completion, document.location)
        if SURROGATE.search(whole.text):
            raise InputError("It is not valid Unicode. Save the file as UTF-8.")
        tokens = _as_tokens(self._text_tokens(whole))
        # A token that spans the join belongs to the completion.
        for index, token in enumerate(self._tokenizer.encode_stream([document.prompt])):
            if index == len(tokens) - 1 or tokens[index] != token:
                break
            tokens[index] = ~token
        return tokens

    def _check_what_is_shown(self, conversation: Conversation, tokens: Tokens) -> list[str]:
        """Refuse a conversation whose calls the template drops. Return a notice for reasoning."""
        tool_names = []
        thoughts = []
        for message in conversation.messages:
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            tool_names += [call["function"]["name"] for call in message.get("tool_calls", ())]
            thought, closer, _ = message["content"].removeprefix("<think>").partition("</think>")
            thoughts.append(message.get("reasoning_content", thought if closer else "").strip())
        if not tool_names and not any(thoughts):
            return []

        learned = self._tokenizer.backend.decode(
            tokens[tokens >= 0], clean_up_tokenization_spaces=False
        )
        for name in tool_names:
            if learned.count(name) < tool_names.count(name):
                raise InputError(f"The chat template leaves out its call of {name}.")
        is_shown = all(thought[:_PROBE_CHARACTERS].strip() in learned for thought in thoughts)
        return [] if is_shown else [_DROPPED_REASONING]


def token_ids(tokens: Tokens) -> Tokens:
    """Return the plain ids of tokens, whether or not they have a loss."""
    return np.where(tokens < 0, ~tokens, tokens)


def _as_tokens(tokens: Iterable[int]) -> Tokens:
    return np.fromiter(tokens, np.int32)
