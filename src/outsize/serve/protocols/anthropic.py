"""Anthropic's `/v1/messages` and `/v1/messages/count_tokens`."""

import re
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field

from outsize.errors import FieldError
from outsize.inference.chat.messages import read_arguments, read_messages, read_text
from outsize.inference.chat.settings import ChatSettings, read_tool_choice
from outsize.serve.choice import Choice
from outsize.serve.http_error import HttpError
from outsize.serve.parsed_request import Json, ParsedRequest
from outsize.serve.protocols.blocks import Block, BlockRequest
from outsize.serve.protocols.chat_fields import require_roles
from outsize.serve.protocols.chat_turn import ChatTurn
from outsize.serve.protocols.fields import PositiveCount, RequestFields, blame_field, validate
from outsize.serve.protocols.openai_fields import (
    CommonFields,
    read_choice_params,
    refuse_unsupported,
)
from outsize.serve.served_model import ServedModel

_ROLES = ("user", "assistant", "system")
_UNSUPPORTED_FIELDS = ("container", "mcp_servers")
_FIELD_NAMES = {"schema": "output_config.format", "stop": "stop_sequences"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_MIN_BYTES_PER_COUNTED_TOKEN = 2
# Claude Code's system text starts with this. It changes with each request, and so would leave
# nothing for the prefix cache to reuse.
_BILLING_HEADER = re.compile(r"^x-anthropic-billing-header:( ?\w+=[^;\s]*;?)*\s*")


class _Thinking(RequestFields):
    """The `thinking` field."""

    type: Literal["enabled", "adaptive", "disabled"]


class _SchemaFormat(RequestFields):
    """The `output_config.format` field."""

    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")  # pydantic uses that name itself.


class _OutputConfig(RequestFields):
    """The `output_config` field."""

    effort: str | None = None
    format: _SchemaFormat | None = None


class _MessageFields(CommonFields):
    """The body of a request."""

    messages: list[Any]
    system: Any = None
    max_tokens: PositiveCount | None = None
    n: Literal[1] = 1
    stop: Any = Field(default=None, alias="stop_sequences")
    tools: list[Any] = Field(default_factory=list)
    tool_choice: dict[str, Any] = Field(default_factory=lambda: {"type": "auto"})
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _SchemaFormat | None = None
    """The older place of `output_config.format`."""


class AnthropicMessage(BlockRequest):
    """A request for the next message of a conversation."""

    def __init__(self, body: Json, served: ServedModel) -> None:
        with blame_field("messages", _FIELD_NAMES):
            fields = _read_fields(body)
            messages, settings, prefill = _read_conversation(fields, served)
            params = read_choice_params(fields, served)
            turn = ChatTurn(
                served, messages, settings, params, max_tokens=fields.max_tokens, prefill=prefill
            )
        super().__init__(turn, served, is_streamed=fields.stream)
        self._envelope = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": served.name,
        }

    def format_answer(self) -> Json:
        """Return the message."""
        content = [_format_block(block) for block in self.blocks]
        return self._envelope | self._ending() | {"content": content, "usage": self._usage()}

    def opening_events(self) -> list[Json]:
        """Return the event that has the message without its content."""
        usage = {"input_tokens": self.turn.prompt_tokens, "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": self._envelope | empty}]

    def keep_alive_event(self) -> Json:
        """Return a ping."""
        return {"type": "ping"}

    def error_event(self, error: HttpError) -> Json:
        """Return the event that ends a stream which has failed."""
        return error.anthropic_body()

    def start_events(self, block: Block) -> Iterator[Json]:
        """Yield the event that has the block without its text."""
        empty = _format_block(block)
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def text_event(self, block: Block, text: str) -> Json:
        """Return the event for the next piece of a block."""
        if block.call:
            delta = {"type": "input_json_delta", "partial_json": text}
        elif block.is_reasoning:
            delta = {"type": "thinking_delta", "thinking": text}
        else:
            delta = {"type": "text_delta", "text": text}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def stop_events(self, block: Block) -> Iterator[Json]:
        """Yield the event that ends a block."""
        yield {"type": "content_block_stop", "index": block.index}

    def closing_events(self) -> Iterator[Json]:
        """Yield the reason for stopping with the usage, and then the end."""
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _ending(self) -> Json:
        reason = self.reader.finish_reason
        if reason == "stop" and self.reader.stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.reader.stop_string}
        return {"stop_reason": _STOP_REASONS.get(reason, "end_turn"), "stop_sequence": None}

    def _usage(self) -> Json:
        """Return the counts of tokens. In this API, `input_tokens` leaves out the cached ones."""
        choice = self.reader.choice
        return {
            "input_tokens": choice.prompt_tokens - choice.reused_tokens,
            "cache_read_input_tokens": choice.reused_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(choice.new_token_ids),
        }


class TokenCount(ParsedRequest):
    """A request for the length of a conversation's prompt, which may exceed the context."""

    def __init__(self, body: Json, served: ServedModel) -> None:
        # The plan has room for this many tokens while a body is parsed.
        max_tokens = served.limits.max_body_bytes // _MIN_BYTES_PER_COUNTED_TOKEN
        with blame_field("messages", _FIELD_NAMES):
            messages, settings, prefill = _read_conversation(_read_fields(body), served)
            renderer = served.chat_renderer
            self._num_tokens = renderer.count_tokens(messages, settings, max_tokens, prefill)

    def make_choices(self) -> list[Choice]:
        """Return no choices, since nothing is generated."""
        return []

    def response(self, choices: Sequence[Choice]) -> Json:
        """Return the count."""
        return {"input_tokens": self._num_tokens}


def _read_fields(body: Json) -> _MessageFields:
    refuse_unsupported(body, also=_UNSUPPORTED_FIELDS)
    fields = validate(_MessageFields, body)
    require_roles(fields.messages, _ROLES)
    for index, tool in enumerate(fields.tools):
        if isinstance(tool, dict) and tool.get("type") not in (None, "custom"):
            raise FieldError(
                f"tools[{index}].type",
                "outsize has no tools of its own, such as web search. Give an input_schema.",
            )
    return fields


def _read_conversation(
    fields: _MessageFields, served: ServedModel
) -> tuple[list[Any], ChatSettings, str]:
    """Return the messages, the settings, and any start of the answer that the request gives."""
    tool_choice, forced_tool = read_tool_choice(fields.tool_choice)
    schema_format = fields.output_config.format or fields.output_format
    settings = ChatSettings(
        system=_BILLING_HEADER.sub("", read_text(fields.system, "system")),
        tools=fields.tools,
        tool_choice=tool_choice,
        forced_tool=forced_tool,
        parallel_tool_calls=not fields.tool_choice.get("disable_parallel_tool_use"),
        schema=schema_format.definition if schema_format else None,
        think=_read_thinking(fields, served),
    )
    *earlier, last = messages = read_messages(fields.messages)
    if last["role"] != "assistant" or "tool_calls" in last or not earlier:
        return messages, settings, ""
    if last["content"] and (settings.schema is not None or settings.must_call):
        raise FieldError(
            "messages", "an answer that is begun cannot be held to a schema or a call."
        )
    return earlier, settings, last["content"]


def _read_thinking(fields: _MessageFields, served: ServedModel) -> str:
    """Return the level of reasoning. In this API, it is off unless someone asks for it."""
    if fields.thinking is None:
        return served.think or "off"
    if fields.thinking.type == "disabled":
        return "off"
    return fields.output_config.effort or "on"


def _format_block(block: Block) -> Json:
    if call := block.call:
        arguments = read_arguments(block.text)
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
    if block.is_reasoning:
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}
