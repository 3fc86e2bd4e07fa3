"""Tools, calls and results as plain text, for a chat template that knows nothing of them."""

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


def describe_tools(
    messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]
) -> list[Message]:
    written: list[Message] = []
    for at, message in enumerate(messages):
        if message["role"] != "tool":
            calls = [_call_text(call["function"]) for call in message.get("tool_calls", ())]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            written.append(
                rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}
            )
            continue
        result = f"<tool_response>\n{message['content']}\n</tool_response>"
        if at and messages[at - 1]["role"] == "tool":  # many templates need the roles to alternate
            written[-1]["content"] += "\n" + result
        else:
            written.append({"role": "user", "content": result})
    return _instructed(written, tools) if tools else written


def _instructed(messages: list[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    text = _INSTRUCTIONS.format(tools=json.dumps(list(tools), ensure_ascii=False))
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _call_text(function: Mapping[str, Any]) -> str:
    return f"{HERMES.opener}\n{json.dumps(function, ensure_ascii=False)}\n{HERMES.closer}"
