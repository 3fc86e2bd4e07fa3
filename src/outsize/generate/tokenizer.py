"""Prompts to token ids and back, in bounded memory."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, takewhile
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

from outsize.checkpoint.folder import Folder, refuse_lfs_pointer
from outsize.errors import InputError, first_line

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages | Sequence[int]

BYTES_PER_PROMPT_TOKEN = 768  # while it is being tokenized
_PIECE_CHARACTERS = 8192
_MOST_CHARACTERS_PER_TOKEN = 256
_LAST_SPACE = re.compile(r".*\S(?= \S)", re.DOTALL)
_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model")


class Tokenizer:
    """With no tokenizer files, tokens read as `<id>`, and random weights take a text's bytes as its tokens."""

    def __init__(self, source: Folder, config: PreTrainedConfig, *, own: bool, random_weights: bool) -> None:
        self._name, self._takes_bytes = source.name, random_weights
        self._vocabulary_size: int = config.get_text_config(decoder=True).vocab_size
        files = [source.path / name for name in _VOCABULARY_FILES if (source.path / name).is_file()]
        for path in files[:1]:
            with path.open("rb") as file:
                refuse_lfs_pointer(path, file.read(64))
        self._backend: Any = _load(source, config if own else None) if files else None

    @property
    def exists(self) -> bool:
        return self._backend is not None

    @property
    def eos_id(self) -> int | None:
        return self._backend.eos_token_id if self.exists else None

    @property
    def has_chat_template(self) -> bool:
        return self.exists and bool(self._backend.chat_template)

    def identity(self) -> list[Any]:
        sample = self._tokenize("Outsize's 1,024 naïve 语 tests.\n", special_tokens=True) if self.exists else None
        return [sample, self._backend.chat_template if self.exists else None]

    def encode(self, prompt: Prompt, *, raw: bool, most_tokens: int) -> list[int]:
        """Text becomes a user's turn, unless `raw` or the model has no chat template."""
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
            raise InputError(
                f"A prompt is text, a list of messages or a list of token ids, not {type(prompt).__name__}."
            )
        if not prompt:
            raise InputError("The prompt is empty.")
        if isinstance(prompt, str) and (raw or not self.has_chat_template):
            token_ids = self._encode_text(prompt, most_tokens, special_tokens=True)
        elif all(type(item) is int for item in prompt):
            token_ids = list(prompt)  # type: ignore[arg-type]
        else:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            token_ids = self._encode_text(self._render(messages), most_tokens, special_tokens=False)
        if len(token_ids) > most_tokens:
            raise PromptTooLong(f"{len(token_ids):,}", most_tokens)
        if not token_ids:
            raise InputError("The prompt is empty.")
        if bad := [token for token in token_ids if not 0 <= token < self._vocabulary_size]:
            raise InputError(
                f"The prompt has token {bad[0]}, and the model has {self._vocabulary_size:,}. Is the tokenizer its own?"
            )
        return token_ids

    def encode_pair(
        self, context: Prompt, continuation: str | Sequence[int], most_tokens: int
    ) -> tuple[list[int], int]:
        """The tokens of both, and how many are the context's. A token that spans the join is the continuation's."""
        if not continuation:
            raise InputError("The continuation is empty.")
        given = self.encode(context, raw=True, most_tokens=most_tokens) if context else []
        if not isinstance(continuation, str):
            token_ids = [*given, *continuation]
        elif isinstance(context, str):
            token_ids = self._encode_text(context + continuation, most_tokens, special_tokens=True)
            given = given or self._tokenize("", special_tokens=True)
        else:
            token_ids = given + self._encode_text(continuation, most_tokens, special_tokens=False)
        num_given = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(given, token_ids[:-1], strict=False))))
        if not num_given:  # the first token needs something before it
            if not self.exists or self.eos_id is None:
                raise InputError(f"The context is empty, and {self._name} has no token that starts a text.")
            start = self._backend.bos_token_id
            token_ids, num_given = [self.eos_id if start is None else start, *token_ids], 1
        return self.encode(token_ids, raw=True, most_tokens=most_tokens), num_given

    def encode_stream(self, pieces: Iterable[str]) -> Iterator[int]:
        """A text of any length. It is cut only before a lone space between words, where tokenizers cut it too."""
        held, is_first = "", True
        for piece in chain(pieces, [None]):
            held += piece or ""
            between_words = _LAST_SPACE.match(held)
            at = (
                len(held)
                if piece is None or len(held) > 8 * _PIECE_CHARACTERS
                else between_words and between_words.end()
            )
            if at:
                # After a word, since some tokenizers mark the start of a text. Those tokens are dropped again.
                lead = [] if is_first else self._tokenize("a", special_tokens=False)
                tokens = self._tokenize("a" * bool(lead) + held[:at], special_tokens=is_first)
                yield from tokens[len(lead) :] if tokens[: len(lead)] == lead else self._tokenize(held[:at], False)
                held, is_first = held[at:], False

    def gather(self, pieces: Iterable[str], most_tokens: int) -> str:
        """Joins a text's pieces, giving up as soon as it is certainly too long, however much more there is."""
        kept, num_tokens, num_characters = [], 0, 0
        for piece in pieces:
            num_tokens += len(self._tokenize(piece, special_tokens=False)) - 8  # a cut can split a few tokens
            num_characters += len(piece)
            if num_tokens > most_tokens or num_characters > _MOST_CHARACTERS_PER_TOKEN * (most_tokens + 1):
                raise PromptTooLong(f"more than {most_tokens:,}", most_tokens)
            kept.append(piece)
        return "".join(kept)

    def _encode_text(self, text: str, most_tokens: int, special_tokens: bool) -> list[int]:
        if len(text) > _PIECE_CHARACTERS:
            self.gather(
                (text[at : at + _PIECE_CHARACTERS] for at in range(0, len(text), _PIECE_CHARACTERS)), most_tokens
            )
        return self._tokenize(text, special_tokens)

    def _tokenize(self, text: str, special_tokens: bool) -> list[int]:
        try:
            data = text.encode()
        except UnicodeEncodeError:
            raise InputError("The prompt is not valid Unicode. Is its file or terminal set to UTF-8?") from None
        if self.exists:
            return list(self._backend.encode(text, add_special_tokens=special_tokens, verbose=False))
        if self._takes_bytes:
            return [byte % self._vocabulary_size for byte in data]
        raise InputError(f"{self._name} has no tokenizer files. Name a model or folder that does with --tokenizer.")

    def _render(self, messages: Sequence[Any]) -> str:
        if not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise InputError('Each message must be a dictionary such as {"role": "user", "content": "Hello"}.')
        if not self.has_chat_template:
            raise InputError(f"{self._name} has no chat template, so it cannot take messages. Give it plain text.")
        try:
            return str(self._backend.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=True))
        except Exception as error:  # a template is a program, run in Jinja's sandbox
            raise InputError(f"The chat template of {self._name} refused the messages: {first_line(error)}") from None

    def decode(self, token_ids: Sequence[int]) -> str:
        if not self.exists:
            return "".join(f"<{token}>" for token in token_ids)
        return str(self._backend.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))


class PromptTooLong(InputError):
    def __init__(self, length: str, most_tokens: int) -> None:
        super().__init__(
            f"The prompt has {length} tokens, and the context is {most_tokens + 1:,} with the answer. "
            "Shorten it, or raise --context if the model allows."
        )


def _load(source: Folder, config: PreTrainedConfig | None) -> Any:
    try:
        return AutoTokenizer.from_pretrained(source.path, config=config, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # the class that the files name may be the checkpoint's own, or gone from transformers
        try:
            return PreTrainedTokenizerFast.from_pretrained(source.path, local_files_only=True)
        except Exception:
            message = f"Cannot load the tokenizer of {source.name}: {first_line(error).rstrip('.')}."
            raise InputError(f"{message} Name another with --tokenizer.") from None
