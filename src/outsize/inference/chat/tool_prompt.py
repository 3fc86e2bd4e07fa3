"""Writes tools, calls and results as plain text, for a chat template that does not show them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from outsize.inference.chat.formats import HERMES, KeywordArguments, TaggedArguments, ToolCallFormat
from outsize.inference.chat.messages import Message
from outsize.inference.chat.patterns import LABEL, NAME

_INSTRUCTIONS = """You have access to the following tools:
<tools>{tools}</tools>

To call a tool, answer in exactly this form, once for each call:
{example}
Its result comes back {where}. If no tool is needed, answer in plain words."""
_EXAMPLE_KEY = "an argument"
_EXAMPLE_VALUE = "its value"


def describe(tools: Sequence[Mapping[str, Any]], call_format: ToolCallFormat) -> str:
    """Return the text that lists the tools for a model, and shows how to call one."""
    match call_format.arguments:
        case TaggedArguments() as syntax:
            argument = syntax.text_opener + _EXAMPLE_VALUE + syntax.closer
            arguments = argument.replace(NAME, _EXAMPLE_KEY)
        case KeywordArguments() as syntax:
            arguments = f"argument{syntax.assignment}{syntax.quote}{_EXAMPLE_VALUE}{syntax.quote}"
        case None:
            arguments = json.dumps({_EXAMPLE_KEY: _EXAMPLE_VALUE})
    return _INSTRUCTIONS.format(
        tools=json.dumps(list(tools), ensure_ascii=False),
        example=_write_call(call_format, "the tool's name", arguments),
        where="inside <tool_response> tags" if call_format is HERMES else "in the next message",
    )


def inline_calls(message: Message) -> Message:
    """Return a copy of `message` whose tool calls follow its content, in the Hermes format."""
    inlined = dict(message)
    parts = [message["content"]] if message["content"] else []
    for call in inlined.pop("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        parts.append(_write_call(HERMES, call["function"]["name"], arguments))
    inlined["content"] = "\n".join(parts)
    return inlined


def inline_results(messages: Sequence[Message]) -> list[Message]:
    """Return the conversation with the tools' results as messages from the user."""
    inlined: list[Message] = []
    previous_role = None
    for message in messages:
        if message["role"] != "tool":
            inlined.append(message)
        elif previous_role == "tool":
            # Many templates need the roles to alternate, so neighbouring results share a message.
            inlined[-1]["content"] += "\n" + _result_text(message)
        else:
            inlined.append({"role": "user", "content": _result_text(message)})
        previous_role = message["role"]
    return inlined


def _write_call(call_format: ToolCallFormat, name: str, arguments: str) -> str:
    head = call_format.head.replace(LABEL, "0").replace(NAME, name)
    return head + arguments + call_format.tail.replace(LABEL, "0")


def _result_text(message: Message) -> str:
    return f"<tool_response>\n{message['content']}\n</tool_response>"
