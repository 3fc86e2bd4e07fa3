"""`/v1/chat/completions`."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from outsize.errors import FieldError
from outsize.inference.chat.deltas import CallArguments, CallStart, Content, Delta, Reasoning
from outsize.inference.chat.output_parser import OutputParser
from outsize.inference.chat.settings import ChatSettings
from outsize.inference.generation_request import TokenLogprobs
from outsize.inference.tokenizer.detokenizer import Detokenizer
from outsize.serve.choice import Choice
from outsize.serve.limits import MAX_LOGPROBS, PARSED_BYTES_PER_BYTE
from outsize.serve.parsed_request import (
    PROMPT_TOKEN_BYTES,
    Json,
    ServedModel,
    blaming,
    require_room,
)
from outsize.serve.protocols.fields import Count, RequestFields, checked
from outsize.serve.protocols.openai import (
    CommonFields,
    Completion,
    new_tokens_for,
    read_wishes,
    refuse_unsupported,
    reseeded,
)


class _Schema(RequestFields):
    body: dict[str, Any] = Field(alias="schema")


class _Format(RequestFields):
    type: Annotated[str, Field(pattern="^(text|json_object|json_schema)$")] = "text"
    json_schema: _Schema | None = None


class _Fields(CommonFields):
    messages: list[Any]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    tools: list[Any] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    response_format: _Format = _Format()
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)


def _read_settings(fields: _Fields) -> ChatSettings:
    match fields.tool_choice:
        case "auto" | "none" | "required":
            tool_choice, forced_tool = fields.tool_choice, None
        case {"type": "function", "function": {"name": str(forced_tool)}}:
            tool_choice = "required"
        case _:
            raise FieldError(
                "tool_choice", 'it must be "auto", "none", "required", or name a function.'
            )
    kind, stated = fields.response_format.type, fields.response_format.json_schema
    if kind == "json_schema" and not stated:
        raise FieldError("response_format.json_schema", "it is missing.")
    options, effort = dict(fields.chat_template_kwargs), fields.reasoning_effort
    switches = [options.pop(name, True) for name in ("enable_thinking", "thinking")]
    return ChatSettings(
        tools=fields.tools,
        tool_choice=tool_choice,
        forced_tool=forced_tool,
        parallel_tool_calls=fields.parallel_tool_calls,
        schema=None
        if kind == "text"
        else stated.body
        if stated and kind == "json_schema"
        else {"type": "object"},
        think=effort != "none" and all(switches),
        template_options=options
        | ({"reasoning_effort": effort} if effort not in (None, "none") else {}),
    )


@dataclass
class _Told:
    """How much of a choice has been sent."""

    reader: OutputParser
    has_begun: bool = False
    has_called: bool = False
    pieces: int = 0
    scores: int = 0


class ChatCompletion(Completion):
    id_prefix, object_names = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, given: Json, served: ServedModel) -> None:
        refuse_unsupported(given, "echo")
        super().__init__(fields := checked(_Fields, given), served)
        if not fields.messages or not all(
            isinstance(m, dict) and isinstance(m.get("role"), str) for m in fields.messages
        ):
            raise FieldError(
                "messages",
                'it must be a list of objects such as {"role": "user", "content": "Hello"}.',
            )
        choice_params, settings = read_wishes(fields, served), _read_settings(fields)
        with blaming("messages"):
            self._turn = turn = served.chat.turn(
                fields.messages, settings, served.limits.context_tokens - 1
            )
        name = "max_tokens" if fields.max_completion_tokens is None else "max_completion_tokens"
        if (asked := getattr(fields, name)) == 0:
            raise FieldError(name, "it must be at least 1.")
        self._new_tokens = new_tokens_for(
            len(turn.token_ids), asked, served.sampling.max_new_tokens, name, served
        )
        self._choice_params = choice_params.with_extras(
            top_logprobs=fields.top_logprobs if fields.logprobs or fields.top_logprobs else None,
            make_constraint=turn.grammar if turn.grammar_bytes else None,
        )
        self._told: dict[int, _Told] = {}
        kept_bytes = len(
            json.dumps(
                [settings.tools, settings.schema, settings.template_options], separators=(",", ":")
            )
        )
        self.question_bytes = (
            len(turn.token_ids) * PROMPT_TOKEN_BYTES + kept_bytes * PARSED_BYTES_PER_BYTE
        )
        self.answer_bytes = fields.n * (
            self._choice_params.max_bytes(len(turn.token_ids), self._new_tokens)
            + turn.grammar_bytes
        )
        require_room(self, served.limits)

    def make_choices(self) -> list[Choice]:
        turn, stops = self._turn, self._choice_params.sampling.stop_strings
        self._told = {index: _Told(turn.reader()) for index in range(self._n)}
        return [
            Choice(
                turn.token_ids,
                self._new_tokens,
                reseeded(self._choice_params, n),
                self._served.eos_ids,
                Detokenizer(turn.decode, stops),
            )
            for n in range(self._n)
        ]

    def _read_on(self, index: int, choice: Choice, has_ended: bool) -> list[Delta]:
        told = self._told[index]
        pieces = choice.pieces[told.pieces :]
        told.pieces += len(pieces)
        deltas = told.reader.feed("".join(pieces)) + (told.reader.finish() if has_ended else [])
        told.has_called |= any(isinstance(delta, CallStart) for delta in deltas)
        return deltas

    def _finish_reason(self, index: int, choice: Choice) -> str:
        return (
            "tool_calls"
            if self._told[index].has_called and choice.finish_reason == "stop"
            else choice.finish_reason
        )

    def whole_choice(self, index: int, choice: Choice) -> Json:
        deltas = self._read_on(index, choice, True)
        content, reasoning = (
            "".join(d.text for d in deltas if isinstance(d, kind)) for kind in (Content, Reasoning)
        )
        calls = [_call(start, deltas) for start in deltas if isinstance(start, CallStart)]
        message: Json = {
            "role": "assistant",
            "content": content or (None if calls else ""),
            "refusal": None,
        }
        message |= {
            name: value
            for name, value in {"reasoning_content": reasoning, "tool_calls": calls}.items()
            if value
        }
        logprobs = (
            self._logprobs(choice.scores)
            if self._choice_params.extras.top_logprobs is not None
            else None
        )
        return {
            "message": message,
            "logprobs": logprobs,
            "finish_reason": self._finish_reason(index, choice),
        }

    def news_of(self, index: int, choice: Choice, has_ended: bool) -> Iterator[Json]:
        told = self._told[index]
        items: list[Json] = (
            [] if told.has_begun else [{"delta": {"role": "assistant", "content": ""}}]
        )
        items += [{"delta": _worded(delta)} for delta in self._read_on(index, choice, has_ended)]
        items += (
            [{"delta": {}, "finish_reason": self._finish_reason(index, choice)}]
            if has_ended
            else []
        )
        if items and (scores := choice.scores[told.scores :]):
            items[-1]["logprobs"], told.scores = self._logprobs(scores), told.scores + len(scores)
        told.has_begun = True
        return iter(items)

    def _logprobs(self, scores: Sequence[TokenLogprobs]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            text = self._served.spell(token)
            return {
                "token": text,
                "logprob": logprob,
                "bytes": None if "\ufffd" in text else list(text.encode()),
            }

        said = [
            s
            for s in scores
            if self._choice_params.sampling.ignore_eos or s.token not in self._served.eos_ids
        ]
        entries = [
            entry(s.token, s.logprob) | {"top_logprobs": [entry(*pair) for pair in s.best]}
            for s in said
        ]
        return {"content": entries, "refusal": None}


def _call(start: CallStart, deltas: Sequence[Delta] = ()) -> Json:
    arguments = "".join(
        d.text for d in deltas if isinstance(d, CallArguments) and d.index == start.index
    )
    return {
        "id": start.id,
        "type": "function",
        "function": {"name": start.name, "arguments": arguments},
    }


def _worded(delta: Delta) -> Json:
    match delta:
        case Content() | Reasoning():
            return {"content" if isinstance(delta, Content) else "reasoning_content": delta.text}
        case CallStart():
            return {"tool_calls": [{"index": delta.index} | _call(delta)]}
        case CallArguments():
            return {"tool_calls": [{"index": delta.index, "function": {"arguments": delta.text}}]}
