"""OpenAI's `/v1/chat/completions`, with tool calls, reasoning and JSON schemas."""

from collections.abc import Sequence
from dataclasses import dataclass

from outsize.errors import FieldError
from outsize.inference.chat.deltas import (
    Answer,
    CallArguments,
    CallStart,
    Content,
    Delta,
    Reasoning,
    format_call,
)
from outsize.inference.generation_request import TokenLogprobs
from outsize.serve.choice import Choice
from outsize.serve.parsed_request import Json
from outsize.serve.protocols.chat_fields import ChatFields, read_chat_fields, read_chat_settings
from outsize.serve.protocols.chat_turn import AnswerReader, ChatTurn
from outsize.serve.protocols.fields import blame_field
from outsize.serve.protocols.openai import OpenAICompletion
from outsize.serve.protocols.openai_fields import read_choice_params
from outsize.serve.served_model import ServedModel

_FIELD_NAMES = {"schema": "response_format", "template_options": "chat_template_kwargs"}


@dataclass
class _ChatCursor:
    """How much of a choice has been sent."""

    reader: AnswerReader
    has_begun: bool = False
    num_scores: int = 0

    def take_scores(self) -> list[TokenLogprobs]:
        """Return the scores that the choice has gained since the last call."""
        new_scores = self.reader.choice.scores[self.num_scores :]
        self.num_scores += len(new_scores)
        return new_scores


class ChatCompletion(OpenAICompletion):
    """A request for `n` answers to one conversation."""

    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def __init__(self, body: Json, served: ServedModel) -> None:
        fields = read_chat_fields(body)
        super().__init__(fields, served)
        self._wants_logprobs = fields.logprobs or fields.top_logprobs > 0
        params = read_choice_params(fields, served)
        if self._wants_logprobs:
            params = params.with_extras(top_logprobs=fields.top_logprobs)
        self._ending_ids = () if params.sampling.ignore_eos else served.eos_ids
        with blame_field("messages", _FIELD_NAMES):
            settings = read_chat_settings(fields)
            max_tokens = _read_max_tokens(fields)
            self._turn = ChatTurn(served, fields.messages, settings, params, max_tokens=max_tokens)
        self._cursors: list[_ChatCursor] = []
        self.request_bytes = self._turn.request_bytes
        self.response_bytes = fields.n * self._turn.choice_bytes
        self.require_fits(served.limits)

    def make_choices(self) -> list[Choice]:
        """Return `n` choices, and give each a parser for its text."""
        numbers = range(self._choices_per_prompt)
        self._cursors = [_ChatCursor(self._turn.start_answer(number)) for number in numbers]
        return [cursor.reader.choice for cursor in self._cursors]

    def format_choice(self, index: int, choice: Choice) -> Json:
        """Return a choice's message, logprobs and finish reason."""
        reader = self._cursors[index].reader
        answer = Answer.join(reader.take_deltas(has_ended=True))
        return {
            "message": _format_message(answer),
            "logprobs": self._format_logprobs(choice.scores) if self._wants_logprobs else None,
            "finish_reason": reader.finish_reason,
        }

    def format_updates(self, index: int, choice: Choice, has_ended: bool) -> list[Json]:
        """Return an update for each new delta of a choice. The last has any new logprobs."""
        cursor = self._cursors[index]
        updates: list[Json] = []
        if not cursor.has_begun:
            cursor.has_begun = True
            updates.append({"delta": {"role": "assistant", "content": ""}})
        for delta in cursor.reader.take_deltas(has_ended):
            updates.append({"delta": _format_delta(delta)})
        if has_ended:
            updates.append({"delta": {}, "finish_reason": cursor.reader.finish_reason})
        if not updates:  # Any new scores wait for the next update.
            return []
        new_scores = cursor.take_scores()
        if new_scores:
            updates[-1]["logprobs"] = self._format_logprobs(new_scores)
        return updates

    def _format_logprobs(self, scores: Sequence[TokenLogprobs]) -> Json:
        """Format the scores of the answer's tokens, without the one that ends it."""
        entries = []
        for score in scores:
            if score.token in self._ending_ids:
                continue
            entry = self._format_token(score.token, score.logprob)
            entry["top_logprobs"] = [
                self._format_token(token, logprob) for token, logprob in score.best
            ]
            entries.append(entry)
        return {"content": entries, "refusal": None}

    def _format_token(self, token: int, logprob: float) -> Json:
        text = self._served.token_text(token)
        is_part_of_a_character = "\N{REPLACEMENT CHARACTER}" in text
        text_bytes = None if is_part_of_a_character else list(text.encode())
        return {"token": text, "logprob": logprob, "bytes": text_bytes}


def _read_max_tokens(fields: ChatFields) -> int | None:
    """Return the answer's limit. `max_completion_tokens` wins over `max_tokens`, its older name."""
    field = "max_tokens" if fields.max_completion_tokens is None else "max_completion_tokens"
    max_tokens: int | None = getattr(fields, field)
    if max_tokens == 0:
        raise FieldError(field, "it must be at least 1.")
    return max_tokens


def _format_message(answer: Answer) -> Json:
    only_calls_tools = bool(answer.tool_calls) and not answer.content
    message: Json = {
        "role": "assistant",
        "content": None if only_calls_tools else answer.content,
        "refusal": None,
    }
    if answer.reasoning:
        message["reasoning_content"] = answer.reasoning
    if answer.tool_calls:
        message["tool_calls"] = answer.tool_calls
    return message


def _format_delta(delta: Delta) -> Json:
    match delta:
        case Content():
            return {"content": delta.text}
        case Reasoning():
            return {"reasoning_content": delta.text}
        case CallStart():
            return {"tool_calls": [{"index": delta.index} | format_call(delta, arguments="")]}
        case CallArguments():
            return {"tool_calls": [{"index": delta.index, "function": {"arguments": delta.text}}]}
