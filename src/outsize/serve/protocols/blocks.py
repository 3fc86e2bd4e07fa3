"""What Anthropic's messages and OpenAI's responses have in common: one answer, made of blocks."""

import secrets
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from outsize.inference.chat.deltas import CallArguments, CallStart, Delta, Reasoning
from outsize.serve.choice import Choice
from outsize.serve.parsed_request import Json, ParsedRequest
from outsize.serve.protocols.chat_turn import AnswerReader, ChatTurn
from outsize.serve.served_model import ServedModel


@dataclass
class Block:
    """A run of reasoning, a run of content, or one tool call."""

    index: int
    is_reasoning: bool
    call: CallStart | None
    pieces: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def text(self) -> str:
        """Return the text so far. A call's is its arguments, as JSON."""
        return "".join(self.pieces)

    def continues_with(self, delta: Delta) -> bool:
        """Return whether `delta` is more of this block."""
        if self.call or isinstance(delta, CallStart):
            return isinstance(delta, CallArguments)
        return self.is_reasoning == isinstance(delta, Reasoning)


class BlockRequest(ParsedRequest):
    """Sorts an answer's deltas into blocks. A subclass formats them, and each one's events."""

    ends_with_done = False
    reader: AnswerReader

    def __init__(self, turn: ChatTurn, served: ServedModel, *, is_streamed: bool) -> None:
        self.is_streamed = is_streamed
        self.turn = turn
        self.blocks: list[Block] = []
        self.request_bytes = turn.request_bytes
        self.response_bytes = turn.choice_bytes
        self.require_fits(served.limits)
        self._is_fully_sent = False

    @abstractmethod
    def format_answer(self) -> Json:
        """Return the whole response, once `blocks` is complete."""

    @abstractmethod
    def start_events(self, block: Block) -> Iterator[Json]:
        """Yield the events that announce a block, which has no text yet."""

    @abstractmethod
    def text_event(self, block: Block, text: str) -> Json:
        """Return the event for the next piece of a block."""

    @abstractmethod
    def stop_events(self, block: Block) -> Iterator[Json]:
        """Yield the events that end a block."""

    @abstractmethod
    def closing_events(self) -> Iterator[Json]:
        """Yield the events that end the stream."""

    def make_choices(self) -> list[Choice]:
        """Return the one choice."""
        self.reader = self.turn.start_answer()
        return [self.reader.choice]

    def response(self, choices: Sequence[Choice]) -> Json:
        """Return the whole response."""
        for delta in self.reader.take_deltas(has_ended=True):
            if self._starts_block(delta):
                self._add_block(delta)
            if not isinstance(delta, CallStart):
                self.blocks[-1].pieces.append(delta.text)
        return self.format_answer()

    def new_events(self, choices: Sequence[Choice]) -> Iterator[Json]:
        """Yield the events of the text that the answer has gained since the last call."""
        if self._is_fully_sent:
            return
        # It is read once, and before the text, since the engine's thread may end it meanwhile.
        has_ended = self.reader.choice.has_ended
        for delta in self.reader.take_deltas(has_ended):
            if self._starts_block(delta):
                if self.blocks:
                    yield from self.stop_events(self.blocks[-1])
                yield from self.start_events(self._add_block(delta))
            if not isinstance(delta, CallStart):
                self.blocks[-1].pieces.append(delta.text)
                yield self.text_event(self.blocks[-1], delta.text)
        if has_ended:
            self._is_fully_sent = True
            if self.blocks:
                yield from self.stop_events(self.blocks[-1])
            yield from self.closing_events()

    def _starts_block(self, delta: Delta) -> bool:
        return not self.blocks or not self.blocks[-1].continues_with(delta)

    def _add_block(self, delta: Delta) -> Block:
        call = delta if isinstance(delta, CallStart) else None
        self.blocks.append(Block(len(self.blocks), isinstance(delta, Reasoning), call))
        return self.blocks[-1]
