"""Converts prompts to token ids and back, in bounded memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import PreTrainedConfig

from outsize.checkpoint.source import CheckpointSource
from outsize.errors import InputError
from outsize.inference.tokenizer.chat_template import ChatTemplate, read_template_file
from outsize.inference.tokenizer.control_tokens import ControlTokens, has_marks
from outsize.inference.tokenizer.conversation import ConversationEncoder
from outsize.inference.tokenizer.files import TokenizerFiles
from outsize.inference.tokenizer.passages import DUMMY_PREFIX, PASSAGE_CHARACTERS
from outsize.utils.text_files import cut_between_words

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages | Sequence[int]

BYTES_PER_PROMPT_TOKEN = 768
"""The RAM that each token of a prompt takes while the prompt is being tokenized."""

# A longer prompt is first counted in pieces of this size, in case it is far too long.
_PIECE_CHARACTERS = 8192
_MAX_EXTRA_TOKENS_PER_CUT = 8  # A cut between two pieces can split a few tokens.
_MAX_CHARACTERS_PER_TOKEN = 256
# Stored digests include this sentence's tokens, so changing it would stop jobs from resuming.
_IDENTITY_SAMPLE = "Outsize's 1,024 naïve 语 tests.\n"


class PromptTooLong(InputError):
    """A prompt leaves no room in the context for an answer. `length` says how long it is."""

    def __init__(self, length: str, max_num_tokens: int) -> None:
        super().__init__(
            f"The prompt has {length} tokens, "
            f"and the context is {max_num_tokens + 1:,} with the answer. "
            "Shorten it, or raise --context if the model allows."
        )


class Tokenizer:
    """A model's tokenizer and chat template, with checks on the prompts that it encodes.

    A model may have no tokenizer files. It then takes only token ids, and each token decodes to
    `<id>`. With `random_weights` it also takes text, whose bytes stand in for tokens.

    `own` says that `source` is the model itself, and not one that only lends its tokenizer.
    """

    def __init__(
        self, source: CheckpointSource, config: PreTrainedConfig, *, own: bool, random_weights: bool
    ) -> None:
        self._model_name = source.name
        self._falls_back_to_bytes = random_weights
        self._vocabulary_size: int = config.get_text_config(decoder=True).vocab_size
        self.files = TokenizerFiles(source, config, own=own)
        self.backend: Any = self.files.load()
        """The transformers tokenizer, or None if there are no tokenizer files."""
        self.template = ChatTemplate(source.name, self.backend)
        self._has_replaced_template = False

    def replace_template(self, path: Path) -> None:
        """Use the chat template in a file in place of the model's own. Call it before any use."""
        if not self.exists:
            raise InputError(self.files.absence())
        self.backend.chat_template = read_template_file(path)
        self.backend.response_template = None  # It describes the answers to the old template.
        self._has_replaced_template = True
        try:
            self.backend.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
        except TemplateSyntaxError as error:
            raise InputError(
                f"{path} is not valid Jinja on line {error.lineno}: {error.message}"
            ) from None
        except Exception:  # It may take only messages of a form of its own.
            pass

    @cached_property
    def control_tokens(self) -> ControlTokens:
        """The tokens that only the chat template may write."""
        source = self.template.source() + self.template.source(with_tools=True)
        return ControlTokens(self.backend, source)

    @property
    def exists(self) -> bool:
        """Whether the model has tokenizer files."""
        return self.backend is not None

    @property
    def has_chat_template(self) -> bool:
        """Whether the model takes messages."""
        return self.template.exists

    @property
    def eos_id(self) -> int | None:
        """The id of the end-of-sequence token, if the tokenizer names one."""
        return self.backend.eos_token_id if self.exists else None

    def special_ids(self) -> dict[str, int | None]:
        """Return the ids of the special tokens, under the names that a model's config uses."""
        if not self.exists:
            return {}
        names = ("bos_token_id", "eos_token_id", "pad_token_id")
        return {name: getattr(self.backend, name) for name in names}

    def identity(self) -> list[Any]:
        """Return JSON values that tell this tokenizer from others, for a job that resumes."""
        if not self.exists:
            return [None, None]
        sample_ids = self._tokenize(_IDENTITY_SAMPLE, add_special_tokens=True)
        return [sample_ids, self.backend.chat_template]

    def save(self, folder: Path) -> None:
        """Write the tokenizer into `folder`, as files that `AutoTokenizer` reads."""
        self.files.save(self.backend, folder)
        if self._has_replaced_template:  # transformers prefers this file to any other template.
            (folder / "chat_template.jinja").write_text(self.template.source(), encoding="utf-8")

    def warm_up(self) -> None:
        """Load the code that tokenizing needs, so that measuring the process's memory counts it."""
        messages = [{"role": role, "content": "Hello"} for role in ("user", "assistant")]
        with suppress(InputError):
            list(self.encode_stream(["Hello, world."]))
            list(self.encode_conversation(messages))

    def encode(
        self, prompt: Prompt, *, raw: bool, max_num_tokens: int, think: bool = True
    ) -> list[int]:
        """Return the checked token ids of a prompt: a text, a list of messages or a list of ids.

        A text becomes a user's message, unless `raw` is set or the model has no chat template.
        Messages reach the template verbatim, as they do in a batch that version 0.1 began. All
        others go through `ChatRenderer`. `think` lets the model reason before it answers.
        """
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
            raise InputError(
                "A prompt is text, a list of messages or a list of token ids, "
                f"not {type(prompt).__name__}."
            )
        if not prompt:
            raise InputError("The prompt is empty.")

        if isinstance(prompt, str) and (raw or not self.has_chat_template):
            token_ids = self._tokenize_bounded(prompt, max_num_tokens, add_special_tokens=True)
        elif all(type(item) is int for item in prompt):
            token_ids = list(prompt)  # type: ignore[arg-type]
        else:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            text = self.template.render(messages, think=think)
            return self.encode_rendered(text, max_num_tokens)
        self._check_prompt(token_ids, max_num_tokens)
        return token_ids

    def encode_rendered(self, text: str, max_num_tokens: int) -> list[int]:
        """Return the checked token ids of a chat template's text, which has its special tokens."""
        token_ids = self._tokenize_bounded(text, max_num_tokens, add_special_tokens=False)
        self._check_prompt(token_ids, max_num_tokens)
        return token_ids

    def encode_marked(self, text: str, max_num_tokens: int) -> list[int]:
        """Do as `encode_rendered`, but keep what `control_tokens` has marked as plain text."""
        if not has_marks(text):
            return self.encode_rendered(text, max_num_tokens)
        self.gather(_in_pieces(text), max_num_tokens)
        token_ids = self.control_tokens.encode(text)
        self._check_prompt(token_ids, max_num_tokens)
        return token_ids

    def encode_pair(
        self, context: Prompt, continuation: str | Sequence[int], max_num_tokens: int
    ) -> tuple[list[int], int]:
        """Return the token ids of a context and its continuation, and how many are the context's.

        A token that spans the join is the continuation's. Each of the two gets at least one token.
        """
        if not continuation:
            raise InputError("The continuation is empty.")
        context_ids = []
        if context:
            context_ids = self.encode(context, raw=True, max_num_tokens=max_num_tokens)

        if not isinstance(continuation, str):
            token_ids = [*context_ids, *continuation]
        elif isinstance(context, str):
            text = context + continuation
            token_ids = self._tokenize_bounded(text, max_num_tokens, add_special_tokens=True)
            if not context:  # Even an empty context may have a special token that starts it.
                context_ids = self._tokenize("", add_special_tokens=True)
        else:
            token_ids = context_ids + self._tokenize_bounded(
                continuation, max_num_tokens, add_special_tokens=False
            )

        num_context_tokens = _common_prefix_length(context_ids, token_ids[:-1])
        if num_context_tokens == 0:  # The first token needs another to be predicted from.
            token_ids = [self._start_token(), *token_ids]
            num_context_tokens = 1
        return self.encode(token_ids, raw=True, max_num_tokens=max_num_tokens), num_context_tokens

    def encode_stream(self, pieces: Iterable[str], *, starts_text: bool = True) -> Iterator[int]:
        """Yield the tokens of a text of any length, which arrives in pieces.

        Without `starts_text`, the pieces continue a text that began elsewhere. No end-of-sequence
        token is added, since the text may go on.
        """
        for index, passage in enumerate(cut_between_words(pieces, PASSAGE_CHARACTERS)):
            if starts_text and index == 0:
                yield from self._tokenize_first_passage(passage)
            else:
                yield from self._tokenize_later_passage(passage)

    def encode_conversation(
        self, messages: Messages, tools: Any = None, **keywords: Any
    ) -> Iterator[tuple[int, bool]]:
        """Yield each token of a conversation, and whether the assistant says it.

        The messages reach the template verbatim. `ChatRenderer.encode_for_training` reads them
        first, as a server would. The `keywords` are those of `ConversationEncoder.encode`.
        """
        return self._conversation_encoder.encode(messages, tools, **keywords)

    @cached_property
    def _conversation_encoder(self) -> ConversationEncoder:
        return ConversationEncoder(self.backend, self.template, self.control_tokens)

    def gather(self, pieces: Iterable[str], max_num_tokens: int) -> str:
        """Join the pieces of a prompt's text.

        Raise `PromptTooLong` as soon as the text is certain to be, however much more there is.
        """
        max_num_characters = _MAX_CHARACTERS_PER_TOKEN * (max_num_tokens + 1)
        kept_pieces = []
        min_num_tokens = 0
        num_characters = 0
        for piece in pieces:
            num_piece_tokens = len(self._tokenize(piece, add_special_tokens=False))
            min_num_tokens += num_piece_tokens - _MAX_EXTRA_TOKENS_PER_CUT
            num_characters += len(piece)
            if min_num_tokens > max_num_tokens or num_characters > max_num_characters:
                raise PromptTooLong(f"more than {max_num_tokens:,}", max_num_tokens)
            kept_pieces.append(piece)
        return "".join(kept_pieces)

    def decode(self, token_ids: Sequence[int]) -> str:
        """Return the text of some tokens, leaving out the special ones."""
        if not self.exists:
            return "".join(f"<{token}>" for token in token_ids)
        text = self.backend.decode(
            token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return str(text)

    def _check_prompt(self, token_ids: list[int], max_num_tokens: int) -> None:
        if len(token_ids) > max_num_tokens:
            raise PromptTooLong(f"{len(token_ids):,}", max_num_tokens)
        if not token_ids:
            raise InputError("The prompt is empty.")
        for token in token_ids:
            if not 0 <= token < self._vocabulary_size:
                raise InputError(
                    f"The prompt has token {token}, and the model has {self._vocabulary_size:,}. "
                    "Is the tokenizer its own?"
                )

    def _start_token(self) -> int:
        """Return the token that stands in for an empty context."""
        eos_id = self.eos_id
        if eos_id is None:
            raise InputError(
                f"The context is empty, and {self._model_name} has no token that starts a text."
            )
        bos_id: int | None = self.backend.bos_token_id
        return eos_id if bos_id is None else bos_id

    @cached_property
    def _appends_eos(self) -> bool:
        """Whether the special tokens that are added to a text end with end-of-sequence."""
        return self._tokenize("a", add_special_tokens=True)[-1:] == [self.eos_id]

    def _tokenize_first_passage(self, passage: str) -> list[int]:
        token_ids = self._tokenize(passage, add_special_tokens=True)
        return token_ids[:-1] if self._appends_eos else token_ids

    def _tokenize_later_passage(self, passage: str) -> list[int]:
        prefix_ids = self._tokenize(DUMMY_PREFIX, add_special_tokens=False)
        token_ids = self._tokenize(DUMMY_PREFIX + passage, add_special_tokens=False)
        if token_ids[: len(prefix_ids)] == prefix_ids:
            return token_ids[len(prefix_ids) :]
        # The prefix merged with the passage's first word, so its tokens cannot be dropped.
        return self._tokenize(passage, add_special_tokens=False)

    def _tokenize_bounded(
        self, text: str, max_num_tokens: int, *, add_special_tokens: bool
    ) -> list[int]:
        """Tokenize `text`, but refuse one that is far too long before it takes much memory."""
        if len(text) > _PIECE_CHARACTERS:
            self.gather(_in_pieces(text), max_num_tokens)
        return self._tokenize(text, add_special_tokens=add_special_tokens)

    def _tokenize(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            utf8 = text.encode()
        except UnicodeEncodeError:
            raise InputError(
                "The prompt is not valid Unicode. Is its file or terminal set to UTF-8?"
            ) from None
        if self.exists:
            return list(
                self.backend.encode(text, add_special_tokens=add_special_tokens, verbose=False)
            )
        if self._falls_back_to_bytes:
            return [byte % self._vocabulary_size for byte in utf8]
        raise InputError(self.files.absence())


def _in_pieces(text: str) -> Iterator[str]:
    for start in range(0, len(text), _PIECE_CHARACTERS):
        yield text[start : start + _PIECE_CHARACTERS]


def _common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    for index, (token, other) in enumerate(zip(first, second, strict=False)):
        if token != other:
            return index
    return min(len(first), len(second))
