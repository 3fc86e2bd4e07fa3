"""The request for an assistant's turn, which all three chat APIs are translated to."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from outsize.inference.chat.deltas import (
    AnswerParser,
    CallStart,
    Delta,
    Reasoning,
    merge_neighbours,
)
from outsize.inference.chat.settings import ChatSettings
from outsize.inference.tokenizer.detokenizer import Detokenizer
from outsize.serve.choice import Choice, ChoiceParams, TokenizedPrompt
from outsize.serve.limits import PARSED_BYTES_PER_BYTE, PROMPT_TOKEN_BYTES
from outsize.serve.served_model import ServedModel


class AnswerReader:
    """Parses the text of one choice while the engine is still writing it."""

    def __init__(self, choice: Choice, parser: AnswerParser, detokenizer: Detokenizer) -> None:
        self.choice = choice
        self.num_reasoning_tokens = 0
        self._parser = parser
        self._detokenizer = detokenizer
        self._num_pieces = 0
        self._has_called_tool = False

    def take_deltas(self, has_ended: bool) -> list[Delta]:
        """Parse the text that the choice has gained since the last call."""
        deltas: list[Delta] = []
        for piece in self.choice.pieces[self._num_pieces :]:
            self._num_pieces += 1
            new_deltas = self._parser.feed(piece)
            if any(isinstance(delta, Reasoning) for delta in new_deltas):
                self.num_reasoning_tokens = self._num_pieces
            deltas += new_deltas
        if has_ended:
            deltas += self._parser.finish()
        if any(isinstance(delta, CallStart) for delta in deltas):
            self._has_called_tool = True
        return merge_neighbours(deltas)

    @property
    def finish_reason(self) -> str:
        """Return `stop`, `length` or `tool_calls`, once all the text has been parsed."""
        if self._has_called_tool and self.choice.finish_reason == "stop":
            return "tool_calls"
        return self.choice.finish_reason

    @property
    def stop_string(self) -> str | None:
        """Return the stop string that ended the choice, if one did."""
        return self._detokenizer.stop_string


class ChatTurn:
    """A rendered conversation, with the settings of its answers and the memory that they take."""

    def __init__(
        self,
        served: ServedModel,
        messages: Sequence[Any],
        settings: ChatSettings,
        params: ChoiceParams,
        *,
        max_tokens: int | None,
        prefill: str = "",
    ) -> None:
        context_tokens = served.limits.context_tokens
        settings = replace(settings, think=settings.think or served.think)
        chat_prompt = served.chat_renderer.turn(messages, settings, context_tokens - 1, prefill)
        self.prompt_tokens = len(chat_prompt.token_ids)
        # Agents ask for more than most contexts hold, so the limit is only a ceiling.
        room_tokens = context_tokens - self.prompt_tokens
        max_tokens = max_tokens or served.default_sampling.max_new_tokens or room_tokens
        max_new_tokens = min(max_tokens, room_tokens)
        self._eos_ids = served.eos_ids
        self._chat_prompt = chat_prompt
        self._prompt = TokenizedPrompt(chat_prompt.token_ids, max_new_tokens)
        self._params = params.with_extras(
            make_constraint=chat_prompt.grammar if chat_prompt.grammar_bytes else None
        )
        self.request_bytes = self.prompt_tokens * PROMPT_TOKEN_BYTES + _held_bytes(settings)
        """The RAM that this object holds."""
        self.choice_bytes = self._params.max_bytes(self._prompt) + chat_prompt.grammar_bytes
        """The most RAM that one answer takes."""

    def start_answer(self, number: int = 0) -> AnswerReader:
        """Return a reader with a new choice for the engine to run."""
        params = self._params.reseeded(number)
        detokenizer = Detokenizer(self._chat_prompt.decode, params.sampling.stop_strings)
        choice = Choice(self._prompt, params, self._eos_ids, detokenizer)
        return AnswerReader(choice, self._chat_prompt.reader(), detokenizer)


def _held_bytes(settings: ChatSettings) -> int:
    """Return the most RAM that the parts of the body which outlive parsing can take."""
    held = [settings.tools, settings.schema, settings.template_options]
    return len(json.dumps(held, separators=(",", ":"))) * PARSED_BYTES_PER_BYTE
