"""OpenAI's `/v1/chat/completions`, with tool calls, reasoning and JSON schemas."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from outsize.errors import FieldError
from outsize.inference.chat.deltas import (
    AnswerParser,
    CallArguments,
    CallStart,
    Content,
    Delta,
    Reasoning,
)
from outsize.inference.chat.settings import ChatSettings
from outsize.inference.generation_request import TokenLogprobs
from outsize.inference.tokenizer.detokenizer import Detokenizer
from outsize.serve.choice import Choice, TokenizedPrompt
from outsize.serve.limits import PARSED_BYTES_PER_BYTE, PROMPT_TOKEN_BYTES
from outsize.serve.parsed_request import Json
from outsize.serve.protocols.chat_fields import ChatFields, read_chat_fields, read_chat_settings
from outsize.serve.protocols.fields import blame_field
from outsize.serve.protocols.openai import OpenAICompletion
from outsize.serve.protocols.openai_fields import read_choice_params, resolve_max_tokens
from outsize.serve.served_model import ServedModel


@dataclass
class _Cursor:
    """How much of a choice has been parsed and sent."""

    parser: AnswerParser
    has_begun: bool = False
    has_called_tool: bool = False
    num_pieces: int = 0
    num_scores: int = 0

    def take_deltas(self, choice: Choice, has_ended: bool) -> list[Delta]:
        """Parse the text that the choice has gained since the last call."""
        new_pieces = choice.pieces[self.num_pieces :]
        self.num_pieces += len(new_pieces)
        deltas = self.parser.feed("".join(new_pieces))
        if has_ended:
            deltas = deltas + self.parser.finish()
        if any(isinstance(delta, CallStart) for delta in deltas):
            self.has_called_tool = True
        return deltas

    def take_scores(self, choice: Choice) -> list[TokenLogprobs]:
        """Return the scores that the choice has gained since the last call."""
        new_scores = choice.scores[self.num_scores :]
        self.num_scores += len(new_scores)
        return new_scores

    def finish_reason(self, choice: Choice) -> str:
        """Return why the choice ended, once all its text has been parsed."""
        if self.has_called_tool and choice.finish_reason == "stop":
            return "tool_calls"
        return choice.finish_reason


class ChatCompletion(OpenAICompletion):
    """A request for `n` answers to one conversation."""

    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def __init__(self, body: Json, served: ServedModel) -> None:
        fields = read_chat_fields(body)
        super().__init__(fields, served)
        params = read_choice_params(fields, served)
        settings = read_chat_settings(fields)
        max_prompt_tokens = served.limits.context_tokens - 1
        with blame_field("messages"):
            chat_prompt = served.chat_renderer.turn(fields.messages, settings, max_prompt_tokens)
        prompt_tokens = len(chat_prompt.token_ids)
        max_new_tokens = _max_new_tokens(fields, prompt_tokens, served)

        wants_logprobs = fields.logprobs or fields.top_logprobs > 0
        self._params = params.with_extras(
            top_logprobs=fields.top_logprobs if wants_logprobs else None,
            make_constraint=chat_prompt.grammar if chat_prompt.grammar_bytes else None,
        )
        self._chat_prompt = chat_prompt
        self._prompt = TokenizedPrompt(chat_prompt.token_ids, max_new_tokens)
        self._cursors: list[_Cursor] = []

        self.request_bytes = prompt_tokens * PROMPT_TOKEN_BYTES + _held_bytes(settings)
        choice_bytes = self._params.max_bytes(self._prompt) + chat_prompt.grammar_bytes
        self.response_bytes = fields.n * choice_bytes
        self.require_fits(served.limits)

    def make_choices(self) -> list[Choice]:
        """Return `n` choices, and give each a parser for its text."""
        choices = []
        for number in range(self._choices_per_prompt):
            params = self._params.reseeded(number)
            detokenizer = Detokenizer(self._chat_prompt.decode, params.sampling.stop_strings)
            choices.append(Choice(self._prompt, params, self._served.eos_ids, detokenizer))
            self._cursors.append(_Cursor(self._chat_prompt.reader()))
        return choices

    def format_choice(self, index: int, choice: Choice) -> Json:
        """Return a choice's message, logprobs and finish reason."""
        cursor = self._cursors[index]
        deltas = cursor.take_deltas(choice, has_ended=True)
        wants_logprobs = self._params.extras.top_logprobs is not None
        return {
            "message": _format_message(deltas),
            "logprobs": self._format_logprobs(choice.scores) if wants_logprobs else None,
            "finish_reason": cursor.finish_reason(choice),
        }

    def format_updates(self, index: int, choice: Choice, has_ended: bool) -> list[Json]:
        """Return an update for each new delta of a choice. The last has any new logprobs."""
        cursor = self._cursors[index]
        updates: list[Json] = []
        if not cursor.has_begun:
            cursor.has_begun = True
            updates.append({"delta": {"role": "assistant", "content": ""}})
        for delta in cursor.take_deltas(choice, has_ended):
            updates.append({"delta": _format_delta(delta)})
        if has_ended:
            updates.append({"delta": {}, "finish_reason": cursor.finish_reason(choice)})
        if not updates:  # Any new scores wait for the next update.
            return []
        new_scores = cursor.take_scores(choice)
        if new_scores:
            updates[-1]["logprobs"] = self._format_logprobs(new_scores)
        return updates

    def _format_logprobs(self, scores: Sequence[TokenLogprobs]) -> Json:
        """Format the scores of the answer's tokens, without the one that ends it."""
        ending_ids = () if self._params.sampling.ignore_eos else self._served.eos_ids
        entries = []
        for score in scores:
            if score.token in ending_ids:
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


def _max_new_tokens(fields: ChatFields, prompt_tokens: int, served: ServedModel) -> int:
    """Return the answer's limit. `max_completion_tokens` wins over `max_tokens`, its older name."""
    field = "max_tokens" if fields.max_completion_tokens is None else "max_completion_tokens"
    asked_tokens = getattr(fields, field)
    if asked_tokens == 0:
        raise FieldError(field, "it must be at least 1.")
    return resolve_max_tokens(
        asked_tokens,
        field=field,
        default_tokens=served.default_sampling.max_new_tokens,
        prompt_tokens=prompt_tokens,
        context_tokens=served.limits.context_tokens,
    )


def _held_bytes(settings: ChatSettings) -> int:
    """Return the most RAM that the parts of the body which outlive parsing can take."""
    held = [settings.tools, settings.schema, settings.template_options]
    return len(json.dumps(held, separators=(",", ":"))) * PARSED_BYTES_PER_BYTE


def _format_message(deltas: Sequence[Delta]) -> Json:
    """Join all the deltas of an answer into one message."""
    content = "".join(delta.text for delta in deltas if isinstance(delta, Content))
    reasoning = "".join(delta.text for delta in deltas if isinstance(delta, Reasoning))
    tool_calls = [
        _format_tool_call(delta, _arguments_of(delta, deltas))
        for delta in deltas
        if isinstance(delta, CallStart)
    ]
    only_calls_tools = bool(tool_calls) and not content
    message: Json = {
        "role": "assistant",
        "content": None if only_calls_tools else content,
        "refusal": None,
    }
    if reasoning:
        message["reasoning_content"] = reasoning
    if tool_calls:
        message["tool_calls"] = tool_calls
    return message


def _arguments_of(call: CallStart, deltas: Sequence[Delta]) -> str:
    return "".join(
        delta.text
        for delta in deltas
        if isinstance(delta, CallArguments) and delta.index == call.index
    )


def _format_tool_call(call: CallStart, arguments: str) -> Json:
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _format_delta(delta: Delta) -> Json:
    match delta:
        case Content():
            return {"content": delta.text}
        case Reasoning():
            return {"reasoning_content": delta.text}
        case CallStart():
            return {"tool_calls": [{"index": delta.index} | _format_tool_call(delta, arguments="")]}
        case CallArguments():
            return {"tool_calls": [{"index": delta.index, "function": {"arguments": delta.text}}]}
