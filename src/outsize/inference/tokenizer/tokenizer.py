"""Prompts to token ids and back, in bounded memory."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from outsize.checkpoint.source import CheckpointSource
from outsize.errors import InputError
from outsize.inference.tokenizer.chat_template import ChatTemplate
from outsize.inference.tokenizer.files import TokenizerFiles
from outsize.utils.text_files import SURROGATE, cut_between_words

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages | Sequence[int]

BYTES_PER_PROMPT_TOKEN = 768  # while it is being tokenized
PASSAGE_CHARACTERS = 2048  # the most of a stream that is tokenized at once
_PIECE_CHARACTERS = 8192
_MAX_CHARACTERS_PER_TOKEN = 256


class Tokenizer:
    """With no tokenizer files, tokens read as `<id>`, and random weights take a text's bytes as its tokens."""

    def __init__(
        self, source: CheckpointSource, config: PreTrainedConfig, *, own: bool, random_weights: bool
    ) -> None:
        self._name, self._takes_bytes = source.name, random_weights
        self._vocabulary_size: int = config.get_text_config(decoder=True).vocab_size
        self.files = TokenizerFiles(source, config, own=own)
        self.backend: Any = self.files.load()
        self.template = ChatTemplate(source.name, self.backend)

    @property
    def exists(self) -> bool:
        return self.backend is not None

    @property
    def eos_id(self) -> int | None:
        return self.backend.eos_token_id if self.exists else None

    def special_ids(self) -> dict[str, int | None]:
        """As a config names them."""
        names = ("bos_token_id", "eos_token_id", "pad_token_id") if self.exists else ()
        return {name: getattr(self.backend, name) for name in names}

    @property
    def has_chat_template(self) -> bool:
        return self.template.exists

    def save(self, folder: Path) -> None:
        self.files.save(self.backend, folder)

    def identity(self) -> list[Any]:
        sample = (
            self._tokenize("Outsize's 1,024 naïve 语 tests.\n", special_tokens=True)
            if self.exists
            else None
        )
        return [sample, self.backend.chat_template if self.exists else None]

    def encode(
        self, prompt: Prompt, *, raw: bool, max_num_tokens: int, think: bool = True
    ) -> list[int]:
        """Text becomes a user's turn, unless `raw` or the model has no chat template. `think` allows reasoning."""
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
            raise InputError(
                f"A prompt is text, a list of messages or a list of token ids, not {type(prompt).__name__}."
            )
        if not prompt:
            raise InputError("The prompt is empty.")
        if isinstance(prompt, str) and (raw or not self.has_chat_template):
            token_ids = self._encode_text(prompt, max_num_tokens, special_tokens=True)
        elif all(type(item) is int for item in prompt):
            token_ids = list(prompt)  # type: ignore[arg-type]
        else:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            return self.encode_rendered(self.template.render(messages, think=think), max_num_tokens)
        return self._checked(token_ids, max_num_tokens)

    def encode_rendered(self, text: str, max_num_tokens: int) -> list[int]:
        """What the chat template wrote, which has its special tokens already."""
        return self._checked(
            self._encode_text(text, max_num_tokens, special_tokens=False), max_num_tokens
        )

    def _checked(self, token_ids: list[int], max_num_tokens: int) -> list[int]:
        if len(token_ids) > max_num_tokens:
            raise PromptTooLong(f"{len(token_ids):,}", max_num_tokens)
        if not token_ids:
            raise InputError("The prompt is empty.")
        if bad := [token for token in token_ids if not 0 <= token < self._vocabulary_size]:
            raise InputError(
                f"The prompt has token {bad[0]}, and the model has {self._vocabulary_size:,}. Is the tokenizer its own?"
            )
        return token_ids

    def encode_pair(
        self, context: Prompt, continuation: str | Sequence[int], max_num_tokens: int
    ) -> tuple[list[int], int]:
        """The tokens of both, and how many are the context's. A token that spans the join is the continuation's."""
        if not continuation:
            raise InputError("The continuation is empty.")
        given = self.encode(context, raw=True, max_num_tokens=max_num_tokens) if context else []
        if not isinstance(continuation, str):
            token_ids = [*given, *continuation]
        elif isinstance(context, str):
            token_ids = self._encode_text(
                context + continuation, max_num_tokens, special_tokens=True
            )
            given = given or self._tokenize("", special_tokens=True)
        else:
            token_ids = given + self._encode_text(
                continuation, max_num_tokens, special_tokens=False
            )
        num_given = len(
            list(
                takewhile(lambda pair: pair[0] == pair[1], zip(given, token_ids[:-1], strict=False))
            )
        )
        if not num_given:  # the first token needs something before it
            if not self.exists or self.eos_id is None:
                raise InputError(
                    f"The context is empty, and {self._name} has no token that starts a text."
                )
            start = self.backend.bos_token_id
            token_ids, num_given = [self.eos_id if start is None else start, *token_ids], 1
        return self.encode(token_ids, raw=True, max_num_tokens=max_num_tokens), num_given

    def encode_stream(self, pieces: Iterable[str], *, starts: bool = True) -> Iterator[int]:
        """A text of any length or, unless it `starts` here, the rest of one."""
        for number, passage in enumerate(cut_between_words(pieces, PASSAGE_CHARACTERS)):
            if starts and not number:
                tokens = self._tokenize(passage, special_tokens=True)
                yield from tokens[:-1] if self._appends_eos else tokens  # the text may go on
            else:
                # After a word, since some tokenizers mark the start of a text. Those tokens are dropped again.
                lead, tokens = self._tokenize("a", False), self._tokenize("a" + passage, False)
                yield from (
                    tokens[len(lead) :]
                    if tokens[: len(lead)] == lead
                    else self._tokenize(passage, False)
                )

    def encode_conversation(
        self, messages: Messages, tools: Any = None
    ) -> Iterator[tuple[int, bool]]:
        """Each token, and whether the assistant says it: so the token that ends its turn, but not its header."""
        text = self.template.render(messages, to_answer=False, tools=tools)
        if SURROGATE.search(text):
            raise InputError("It is not valid Unicode. Save the file as UTF-8.")
        turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        spans = deque(
            span for at in turns if (span := self._span_of_turn(messages, at, tools, text))
        )
        is_open = False  # the assistant's words are over, and only blanks have followed them
        for token, start, stop in self._located_tokens(text):
            while spans and start >= spans[0][1]:
                is_open |= not range(*spans.popleft())  # an empty turn has only its end
            if spans and stop > spans[0][0]:
                is_open = stop <= spans[0][1] or token not in self._added_ids
                yield token, True
            elif is_open and (token in self._added_ids or text[start:stop].strip()):
                is_open = False
                yield token, token in self._added_ids
            else:
                yield token, is_open
        if is_open and self.eos_id is not None:
            yield self.eos_id, True

    def _span_of_turn(
        self, messages: Messages, at: int, tools: Any, text: str
    ) -> tuple[int, int] | None:
        """What changes in the text when the turn does. Few templates mark turns, and many rewrite the earlier ones."""
        blank = {"role": "assistant", "content": "\ue000"}
        other = self.template.render(
            [*messages[:at], blank, *messages[at + 1 :]], to_answer=False, tools=tools
        )
        if other == text:
            return None
        start = _num_shared(text, other, 1)
        stop = max(start, len(text) - _num_shared(text, other, -1))
        del other
        prompt = self.template.render(messages[:at], tools=tools) if at else text
        return min(start, len(prompt)) if text.startswith(prompt) else start, stop

    def _located_tokens(self, text: str) -> Iterator[tuple[int, int, int]]:
        """Each token, and the range of characters that it covers."""
        at = 0
        for passage in self._cut_around_added_tokens(text):
            lead = "a" if at and passage.startswith(" ") else ""
            found = self.backend(
                lead + passage, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
            if "offset_mapping" not in found:
                raise InputError(
                    f"The tokenizer of {self._name} cannot tell which tokens are the assistant's."
                )
            located = zip(found["input_ids"], found["offset_mapping"], strict=True)
            for token, (start, stop) in islice(
                located, len(self._tokenize(lead, False)) if lead else 0, None
            ):
                yield token, at + start - len(lead), at + stop - len(lead)
            at += len(passage)

    def _cut_around_added_tokens(self, text: str) -> Iterator[str]:
        """Text with no spaces is cut anywhere, which must not be inside a marker such as `<|im_end|>`."""
        start = stop = 0
        for passage in cut_between_words([text], PASSAGE_CHARACTERS):
            stop += len(passage)
            cut = stop
            if not text.startswith(" ", stop):
                for marker in self._added_ids.values():
                    found = text.find(
                        marker, max(start, stop - len(marker) + 1), stop + len(marker) - 1
                    )
                    cut = cut if found < 0 else min(cut, found)
            yield text[start:cut]
            start = cut

    @cached_property
    def _appends_eos(self) -> bool:
        return self._tokenize("a", special_tokens=True)[-1:] == [self.eos_id]

    @cached_property
    def _added_ids(self) -> dict[int, str]:
        added = self.backend.added_tokens_decoder
        return {token: each.content for token, each in added.items() if each.content.strip()}

    def warm_up(self) -> None:
        """Loads the code that tokenizing needs, so that it is there when the process's memory is measured."""
        with suppress(InputError):
            list(self.encode_stream(["Hello, world."]))
            list(
                self.encode_conversation(
                    [{"role": role, "content": "Hello"} for role in ("user", "assistant")]
                )
            )

    def require_chat_template(self) -> None:
        self.template.require()

    def gather(self, pieces: Iterable[str], max_num_tokens: int) -> str:
        """Joins a text's pieces, giving up as soon as it is certainly too long, however much more there is."""
        kept, num_tokens, num_characters = [], 0, 0
        for piece in pieces:
            num_tokens += (
                len(self._tokenize(piece, special_tokens=False)) - 8
            )  # a cut can split a few tokens
            num_characters += len(piece)
            if num_tokens > max_num_tokens or num_characters > _MAX_CHARACTERS_PER_TOKEN * (
                max_num_tokens + 1
            ):
                raise PromptTooLong(f"more than {max_num_tokens:,}", max_num_tokens)
            kept.append(piece)
        return "".join(kept)

    def _encode_text(self, text: str, max_num_tokens: int, special_tokens: bool) -> list[int]:
        if len(text) > _PIECE_CHARACTERS:
            self.gather(
                (
                    text[at : at + _PIECE_CHARACTERS]
                    for at in range(0, len(text), _PIECE_CHARACTERS)
                ),
                max_num_tokens,
            )
        return self._tokenize(text, special_tokens)

    def _tokenize(self, text: str, special_tokens: bool) -> list[int]:
        try:
            data = text.encode()
        except UnicodeEncodeError:
            raise InputError(
                "The prompt is not valid Unicode. Is its file or terminal set to UTF-8?"
            ) from None
        if self.exists:
            return list(self.backend.encode(text, add_special_tokens=special_tokens, verbose=False))
        if self._takes_bytes:
            return [byte % self._vocabulary_size for byte in data]
        raise InputError(self.files.absence())

    def decode(self, token_ids: Sequence[int]) -> str:
        if not self.exists:
            return "".join(f"<{token}>" for token in token_ids)
        return str(
            self.backend.decode(
                token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
        )


class PromptTooLong(InputError):
    def __init__(self, length: str, max_num_tokens: int) -> None:
        super().__init__(
            f"The prompt has {length} tokens, and the context is {max_num_tokens + 1:,} with the answer. "
            "Shorten it, or raise --context if the model allows."
        )


def _num_shared(one: str, other: str, direction: int) -> int:
    """How many characters two texts have in common at their start (1) or end (-1)."""

    def differ(length: int) -> bool:
        return not (
            one.startswith(other[:length]) if direction > 0 else one.endswith(other[-length:])
        )

    return bisect_left(range(1, len(other) + 1), True, key=differ)
