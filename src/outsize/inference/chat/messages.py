"""OpenAI's messages, checked and put as chat templates expect them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from outsize.errors import FieldError

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")


def read_messages(messages: Sequence[Mapping[str, Any]], *, short_ids: bool) -> list[Message]:
    if not messages:
        raise FieldError("messages", "must not be empty.")
    return [
        _read_message(message, f"messages[{at}]", short_ids) for at, message in enumerate(messages)
    ]


def _read_message(given: Mapping[str, Any], field: str, short_ids: bool) -> Message:
    if (role := given["role"]) not in _ROLES:
        raise FieldError(f"{field}.role", f"must be one of {', '.join(_ROLES)}.")
    content = _read_content(given.get("content"), f"{field}.content")
    message: Message = {"role": "system" if role == "developer" else role, "content": content}
    for key in ("name", "reasoning_content"):
        if given.get(key) is not None:
            message[key] = _text(given[key], f"{field}.{key}")
    if role == "tool":
        message["tool_call_id"] = _read_id(
            given.get("tool_call_id"), f"{field}.tool_call_id", short_ids
        )
    if calls := given.get("tool_calls"):
        if role != "assistant" or not isinstance(calls, list):
            raise FieldError(
                f"{field}.tool_calls", "must be a list, in a message of the assistant's."
            )
        message["tool_calls"] = [
            _read_call(call, f"{field}.tool_calls[{at}]", short_ids)
            for at, call in enumerate(calls)
        ]
    if "reasoning_content" in message and not content:
        message["thinking"] = message[
            "reasoning_content"
        ]  # gpt-oss's name, which it refuses beside content
    return message


def _read_content(content: Any, field: str) -> str:
    if isinstance(content, str | None):
        return content or ""
    if not isinstance(content, list):
        raise FieldError(field, "must be text, or a list of text parts.")
    for at, part in enumerate(content):
        if not isinstance(part, Mapping) or part.get("type") != "text":
            raise FieldError(
                f"{field}[{at}].type", 'must be "text". Images, audio and files are not read.'
            )
    return "\n".join(
        _text(part.get("text"), f"{field}[{at}].text") for at, part in enumerate(content)
    )


def _read_call(call: Any, field: str, short_ids: bool) -> Message:
    if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
        raise FieldError(f"{field}.function", "must be an object with a name and arguments.")
    name = _text(function.get("name"), f"{field}.function.name")
    arguments = _read_arguments(function.get("arguments"), f"{field}.function.arguments")
    call_id = _read_id(call.get("id"), f"{field}.id", short_ids)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _read_arguments(given: Any, field: str) -> Mapping[str, Any]:
    try:
        arguments = json.loads(given or "{}") if isinstance(given, str | None) else given
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        raise FieldError(field, "must be the text of a JSON object.")
    return arguments


def _read_id(given: Any, field: str, short: bool) -> str:
    text = _text(given, field)
    if not short or (len(text) == 9 and text.isalnum()):
        return text
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]


def _text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise FieldError(field, "must be text.")
    return value
