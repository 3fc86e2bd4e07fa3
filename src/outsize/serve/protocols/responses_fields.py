"""Reads the fields of OpenAI's Responses API."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from outsize.errors import FieldError
from outsize.inference.chat.messages import Message, read_messages
from outsize.inference.chat.settings import ChatSettings, read_tool_choice
from outsize.serve.parsed_request import Json
from outsize.serve.protocols.fields import PositiveCount, RequestFields, validate
from outsize.serve.protocols.openai_fields import CommonFields, refuse_unsupported

NAMESPACE_SEPARATOR = "."

_STORED_STATE_FIELDS = ("previous_response_id", "conversation", "prompt", "background")
_LOGPROBS = "message.output_text.logprobs"


class _TextFormat(RequestFields):
    """The `text.format` field."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: dict[str, Any] | None = Field(default=None, alias="schema")


class _TextOptions(RequestFields):
    """The `text` field."""

    format: _TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class _ReasoningOptions(RequestFields):
    """The `reasoning` field."""

    effort: str | None = None


class ResponseFields(CommonFields):
    """The body of a request."""

    input: Any
    instructions: str | None = None
    max_output_tokens: PositiveCount | None = None
    n: Literal[1] = 1
    tools: list[Any] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: list[Any] = Field(default_factory=list)


def read_response_fields(body: Json) -> ResponseFields:
    """Validate the body of a request."""
    for name in _STORED_STATE_FIELDS:
        if body.get(name):
            raise FieldError(name, "outsize stores nothing. Send the whole conversation as input.")
    refuse_unsupported(body, also=["top_logprobs"])
    fields = validate(ResponseFields, body)
    if _LOGPROBS in fields.include:
        raise FieldError("include", "logprobs come only with chat completions.")
    return fields


def read_input(fields: ResponseFields) -> list[Message]:
    """Return the conversation. A call in a namespace gets the name that its tool is shown by."""
    if isinstance(fields.input, str):
        return [{"role": "user", "content": fields.input}]
    if not isinstance(fields.input, list):
        raise FieldError("input", "must be text, or a list of items.")
    return read_messages([_with_full_name(item) for item in fields.input], "input")


def read_response_settings(fields: ResponseFields) -> ChatSettings:
    """Return what a request asks for by way of tools, JSON and reasoning."""
    tool_choice, forced_tool = read_tool_choice(_with_full_name(fields.tool_choice))
    effort = fields.reasoning.effort
    return ChatSettings(
        system=fields.instructions,
        tools=list(_function_tools(fields.tools)),
        tool_choice=tool_choice,
        forced_tool=forced_tool,
        parallel_tool_calls=fields.parallel_tool_calls,
        schema=_read_schema(fields.text.format or _TextFormat()),
        think="off" if effort == "none" else effort,
    )


def _function_tools(tools: list[Any]) -> Iterator[Any]:
    """Yield the tools that the client runs. Agents also offer OpenAI's own, such as web search."""
    for tool in tools:
        match tool:
            case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
                for member in _function_tools(members):
                    if isinstance(member, dict):
                        member = _with_full_name(member | {"namespace": namespace})
                    yield member
            case {"type": str(kind)} if kind != "function":
                continue
            case _:
                yield tool


def _with_full_name(item: Any) -> Any:
    match item:
        case {"namespace": str(namespace), "name": str(name), **rest}:
            return rest | {"name": namespace + NAMESPACE_SEPARATOR + name}
    return item


def _read_schema(text_format: _TextFormat) -> dict[str, Any] | None:
    if text_format.type == "text":
        return None
    if text_format.type == "json_object":
        return {"type": "object"}
    if text_format.definition is None:
        raise FieldError("text.format.schema", "it is missing.")
    return text_format.definition
