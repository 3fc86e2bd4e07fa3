"""Reads the fields that only OpenAI's chat completions have."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from outsize.errors import FieldError
from outsize.inference.chat.settings import ChatSettings, read_tool_choice
from outsize.serve.limits import MAX_LOGPROBS
from outsize.serve.parsed_request import Json
from outsize.serve.protocols.fields import Count, RequestFields, validate
from outsize.serve.protocols.openai_fields import CommonFields, refuse_unsupported

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_THINKING_SWITCHES = ("enable_thinking", "thinking")


class JsonSchemaFormat(RequestFields):
    """The `response_format.json_schema` field."""

    definition: dict[str, Any] = Field(alias="schema")  # pydantic uses that name itself.


class ResponseFormat(RequestFields):
    """The `response_format` field."""

    type: Annotated[str, Field(pattern="^(text|json_object|json_schema)$")] = "text"
    json_schema: JsonSchemaFormat | None = None


class ChatFields(CommonFields):
    """The body of a request to `/v1/chat/completions`."""

    messages: list[Any]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    tools: list[Any] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)


def read_chat_fields(body: Json) -> ChatFields:
    """Validate the body of a chat request."""
    refuse_unsupported(body, also=["echo"])
    fields = validate(ChatFields, body)
    require_roles(fields.messages, _ROLES)
    return fields


def require_roles(messages: Sequence[Any], roles: Sequence[str]) -> None:
    """Refuse a conversation unless each of its messages has one of `roles`."""
    if not messages or not all(_has_role(message) for message in messages):
        raise FieldError(
            "messages", 'it must be a list of objects such as {"role": "user", "content": "Hello"}.'
        )
    for index, message in enumerate(messages):
        if message["role"] not in roles:
            raise FieldError(f"messages[{index}].role", f"must be one of {', '.join(roles)}.")


def _has_role(message: Any) -> bool:
    return isinstance(message, dict) and isinstance(message.get("role"), str)


def read_chat_settings(fields: ChatFields) -> ChatSettings:
    """Return what a request asks for by way of tools, JSON and reasoning."""
    tool_choice, forced_tool = read_tool_choice(fields.tool_choice)
    template_options = dict(fields.chat_template_kwargs)
    switches = [
        template_options.pop(name) for name in _THINKING_SWITCHES if name in template_options
    ]
    think = "off" if fields.reasoning_effort == "none" else fields.reasoning_effort
    if switches:
        think = (think or "on") if all(switches) else "off"
    return ChatSettings(
        tools=fields.tools,
        tool_choice=tool_choice,
        forced_tool=forced_tool,
        parallel_tool_calls=fields.parallel_tool_calls,
        schema=_read_schema(fields.response_format),
        think=think,
        template_options=template_options,
    )


def _read_schema(response_format: ResponseFormat) -> dict[str, Any] | None:
    """Return the JSON schema that the answer has to follow, or None if it is free text."""
    if response_format.type == "text":
        return None
    if response_format.type == "json_object":
        return {"type": "object"}
    if response_format.json_schema is None:
        raise FieldError("response_format.json_schema", "it is missing.")
    return response_format.json_schema.definition
