"""Tokenizes a conversation for training, and marks the tokens that the assistant says.

Few chat templates mark the assistant's turns, and many rewrite the earlier ones. So each turn is
found by rendering the conversation again with that turn replaced, and seeing what changes.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import cached_property, partial
from itertools import islice
from typing import Any

from outsize.errors import InputError
from outsize.inference.tokenizer.chat_template import ChatTemplate
from outsize.inference.tokenizer.control_tokens import ControlTokens, split_at_marks
from outsize.inference.tokenizer.passages import DUMMY_PREFIX, cut_outside_markers
from outsize.utils.text_files import SURROGATE

UNLEARNED_KEY = "is_unlearned"
"""The key of an assistant's message that stays in the conversation, and has no loss."""

_PLACEHOLDER = "\ue000"  # A private-use character, which no real turn starts or ends with.


class _Part(Enum):
    """Where a token is in one of the assistant's turns."""

    WORDS = auto()
    END = auto()
    SPACE_AFTER_END = auto()
    OTHER = auto()


class ConversationEncoder:
    """Encodes conversations with one model's template. `backend` is its transformers tokenizer."""

    def __init__(self, backend: Any, template: ChatTemplate, control_tokens: ControlTokens) -> None:
        self._control_tokens = control_tokens
        self._backend = backend
        self._template = template

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Any,
        *,
        options: Mapping[str, Any] | None = None,
        masks_as_trl: bool = False,
    ) -> Iterator[tuple[int, bool]]:
        """Yield each token, and whether the assistant says it.

        The assistant says the marker that ends its turn, but not the header that starts it. If the
        template leaves the last turn without an end, the end-of-sequence token is added. `options`
        are extra variables for the template.

        With `masks_as_trl`, a turn is what the template's `{% generation %}` block holds. If it has
        no such block, a turn includes the whitespace after its end marker.
        """
        render = partial(self._template.render, tools=tools, options=options)
        text = render(messages, add_generation_prompt=False)
        if SURROGATE.search(text):
            raise InputError("It is not valid Unicode. Save the file as UTF-8.")
        turns = _assistant_turns(render, messages, text)
        blocks: deque[range] = deque()
        if masks_as_trl:
            blocks.extend(self._template.generation_blocks(messages, tools, options))
        if blocks and any(message.get(UNLEARNED_KEY) for message in messages):
            last = next(each for each in reversed(messages) if each["role"] == "assistant")
            blocks = _blocks_of_turns(blocks, turns, with_later_ones=not last.get(UNLEARNED_KEY))
        has_blocks = bool(blocks)

        for token, characters, part in self._tokens_with_parts(text, turns):
            while blocks and characters.start >= blocks[0].stop:
                blocks.popleft()
            if has_blocks:
                is_in_block = bool(blocks) and characters.stop > blocks[0].start
                yield token, is_in_block or part is _Part.END
            elif part is _Part.SPACE_AFTER_END:
                yield token, masks_as_trl
            else:
                yield token, part is not _Part.OTHER

    def _tokens_with_parts(
        self, text: str, turns: deque[range]
    ) -> Iterator[tuple[int, range, _Part]]:
        """Yield each token, the characters that it covers, and its part in the assistant's turn."""
        part = _Part.OTHER
        for token, start, stop in self._tokens_with_offsets(text):
            while turns and start >= turns[0].stop:
                passed_turn = turns.popleft()
                if len(passed_turn) == 0:  # An empty turn has only its end marker.
                    part = _Part.WORDS
            is_marker = token in self._markers
            is_space = not is_marker and not text[start:stop].strip()
            if turns and stop > turns[0].start:
                part = _Part.END if is_marker and stop > turns[0].stop else _Part.WORDS
            elif part is _Part.WORDS and is_marker:
                part = _Part.END
            elif not is_space:
                part = _Part.OTHER
            elif part is _Part.END:
                part = _Part.SPACE_AFTER_END
            yield token, range(start, stop), part
        if part is _Part.WORDS and self._backend.eos_token_id is not None:
            yield self._backend.eos_token_id, range(len(text), len(text)), _Part.END

    @cached_property
    def _markers(self) -> dict[int, str]:
        """The text of each added token that is not just whitespace, by its id."""
        added_tokens = self._backend.added_tokens_decoder
        return {
            token: added.content for token, added in added_tokens.items() if added.content.strip()
        }

    def _tokens_with_offsets(self, text: str) -> Iterator[tuple[int, int, int]]:
        """Yield each token of `text`, with the start and stop of the characters that it covers."""
        start = 0
        for index, piece in enumerate(split_at_marks(text)):
            if index % 2:
                for token in self._control_tokens.encode(piece):
                    yield token, start, start + len(piece)
            else:
                yield from self._plain_tokens_with_offsets(piece, start)
            start += len(piece)

    def _plain_tokens_with_offsets(
        self, text: str, passage_start: int
    ) -> Iterator[tuple[int, int, int]]:
        """Do the same for a piece with no marked token, which starts at `passage_start`."""
        for passage in cut_outside_markers(text, self._markers.values()):
            follows_word = passage_start > 0 and passage.startswith(" ")
            prefix = DUMMY_PREFIX if follows_word else ""
            encoding = self._backend(
                prefix + passage,
                add_special_tokens=False,
                return_offsets_mapping=True,
                verbose=False,
            )
            if "offset_mapping" not in encoding:
                raise InputError(
                    f"The tokenizer of {self._template.model_name} "
                    "cannot tell which tokens are the assistant's."
                )
            tokens = zip(encoding["input_ids"], encoding["offset_mapping"], strict=True)
            shift = passage_start - len(prefix)
            for token, (start, stop) in islice(tokens, self._count_tokens(prefix), None):
                yield token, start + shift, stop + shift
            passage_start += len(passage)

    def _count_tokens(self, text: str) -> int:
        if not text:
            return 0
        return len(self._backend.encode(text, add_special_tokens=False, verbose=False))


def _assistant_turns(
    render: Callable[..., str], messages: Sequence[Mapping[str, Any]], text: str
) -> deque[range]:
    """Return the range of characters in `text` that each of the assistant's turns covers."""
    turns: deque[range] = deque()
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and not message.get(UNLEARNED_KEY):
            turn = _locate_turn(render, messages, index, text)
            if turn is not None:
                turns.append(turn)
    return turns


def _blocks_of_turns(
    blocks: Sequence[range], turns: Sequence[range], *, with_later_ones: bool
) -> deque[range]:
    """Return the blocks that touch one of the turns, and perhaps those after the last turn."""
    return deque(
        block
        for block in blocks
        if any(block.start <= turn.stop and turn.start < block.stop for turn in turns)
        or (with_later_ones and turns and block.start > turns[-1].stop)
    )


def _locate_turn(
    render: Callable[..., str], messages: Sequence[Mapping[str, Any]], index: int, text: str
) -> range | None:
    """Return the characters of `text` that depend on message `index`, or None if none do."""
    replaced = list(messages)
    replaced[index] = {"role": "assistant", "content": _PLACEHOLDER}
    try:
        other_text = render(replaced, add_generation_prompt=False)
    except InputError:  # Some templates refuse a tool's result once its call is gone.
        so_far = messages[: index + 1]
        text_so_far = render(so_far, add_generation_prompt=False)
        if index == len(messages) - 1 or not text.startswith(text_so_far):
            raise
        return _locate_turn(render, so_far, index, text_so_far)
    if other_text == text:
        return None
    start = _common_prefix_length(text, other_text)
    stop = max(start, len(text) - _common_suffix_length(text, other_text))
    del other_text  # Only two renderings are held at a time.

    if index > 0:
        # The model must also write whatever the template puts between its prompt and the words.
        prompt = render(messages[:index])
        if text.startswith(prompt):
            start = min(start, len(prompt))
    return range(start, stop)


def _common_prefix_length(text: str, other: str) -> int:
    """Count the characters that two texts start with. Bisection beats a loop in Python."""
    lengths = range(1, len(other) + 1)
    return bisect_left(lengths, True, key=lambda length: not text.startswith(other[:length]))


def _common_suffix_length(text: str, other: str) -> int:
    """Count the characters that two texts end with."""
    lengths = range(1, len(other) + 1)
    return bisect_left(lengths, True, key=lambda length: not text.endswith(other[-length:]))
