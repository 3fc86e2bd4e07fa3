"""Writes tools, calls and results as plain text, for a chat template that does not support them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from outsize.inference.chat.formats import HERMES
from outsize.inference.chat.messages import Message

_INSTRUCTIONS = """You have access to the following tools:
<tools>{tools}</tools>

To call a tool, answer in exactly this form, once for each call:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>
Its result comes back inside <tool_response> tags. If no tool is needed, answer in plain words."""


def inline_tools(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Return the conversation with everything about tools moved into the messages' content.

    The system message lists the tools, calls are written in the Hermes format, and results come
    from the user.
    """
    inlined: list[Message] = []
    previous_role = None
    for message in messages:
        if message["role"] != "tool":
            inlined.append(_inline_calls(message))
        elif previous_role == "tool":
            # Many templates need the roles to alternate, so neighbouring results share a message.
            inlined[-1]["content"] += "\n" + _result_text(message)
        else:
            inlined.append({"role": "user", "content": _result_text(message)})
        previous_role = message["role"]
    return _add_instructions(inlined, tools) if tools else inlined


def _inline_calls(message: Message) -> Message:
    """Return a copy of `message` whose tool calls follow its content as text."""
    inlined = dict(message)
    parts = [message["content"]] if message["content"] else []
    for call in inlined.pop("tool_calls", ()):
        function = json.dumps(call["function"], ensure_ascii=False)
        parts.append(f"{HERMES.opener}\n{function}\n{HERMES.closer}")
    inlined["content"] = "\n".join(parts)
    return inlined


def _result_text(message: Message) -> str:
    return f"<tool_response>\n{message['content']}\n</tool_response>"


def _add_instructions(messages: list[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Describe the tools at the end of the system message, or in a new one."""
    instructions = _INSTRUCTIONS.format(tools=json.dumps(list(tools), ensure_ascii=False))
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
    return [{"role": "system", "content": instructions}, *messages]
