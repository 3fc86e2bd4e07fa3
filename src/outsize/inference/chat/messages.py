"""Checks messages in OpenAI's format, and converts them to the form that chat templates expect.

Each `field` argument is the path of a value in the request, such as `messages[2].content`. Errors
quote it.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from outsize.errors import FieldError

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHORT_ID_CHARACTERS = 9


def read_messages(messages: Sequence[Mapping[str, Any]], *, short_ids: bool) -> list[Message]:
    """Check a request's messages, and return them as a chat template takes them.

    `short_ids` is for Mistral's templates, which take only call ids of nine letters and digits.
    """
    if not messages:
        raise FieldError("messages", "must not be empty.")
    return [
        _read_message(message, f"messages[{index}]", short_ids)
        for index, message in enumerate(messages)
    ]


def _read_message(given: Mapping[str, Any], field: str, short_ids: bool) -> Message:
    role = given["role"]
    if role not in _ROLES:
        raise FieldError(f"{field}.role", f"must be one of {', '.join(_ROLES)}.")
    if role == "developer":
        role = "system"
    content = _read_content(given.get("content"), f"{field}.content")
    message: Message = {"role": role, "content": content}

    for key in ("name", "reasoning_content"):
        if given.get(key) is not None:
            message[key] = _read_text(given[key], f"{field}.{key}")
    if role == "tool":
        call_id = given.get("tool_call_id")
        message["tool_call_id"] = _read_call_id(call_id, f"{field}.tool_call_id", short_ids)
    if calls := given.get("tool_calls"):
        message["tool_calls"] = _read_calls(calls, role, f"{field}.tool_calls", short_ids)
    if "reasoning_content" in message and not content:
        # gpt-oss's template knows reasoning by this name, and refuses it beside content.
        message["thinking"] = message["reasoning_content"]
    return message


def _read_content(content: Any, field: str) -> str:
    """Return a message's content as one string. A list of text parts is joined by newlines."""
    if content is None:
        return ""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise FieldError(field, "must be text, or a list of text parts.")
    for index, part in enumerate(content):
        if not isinstance(part, Mapping) or part.get("type") != "text":
            raise FieldError(
                f"{field}[{index}].type", 'must be "text". Images, audio and files are not read.'
            )
    return "\n".join(
        _read_text(part.get("text"), f"{field}[{index}].text") for index, part in enumerate(content)
    )


def _read_calls(calls: Any, role: str, field: str, short_ids: bool) -> list[dict[str, Any]]:
    if role != "assistant" or not isinstance(calls, list):
        raise FieldError(field, "must be a list, in a message of the assistant's.")
    return [_read_call(call, f"{field}[{index}]", short_ids) for index, call in enumerate(calls)]


def _read_call(call: Any, field: str, short_ids: bool) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise FieldError(f"{field}.function", "must be an object with a name and arguments.")
    name = _read_text(function.get("name"), f"{field}.function.name")
    arguments = _read_arguments(function.get("arguments"), f"{field}.function.arguments")
    call_id = _read_call_id(call.get("id"), f"{field}.id", short_ids)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _read_arguments(arguments: Any, field: str) -> Mapping[str, Any]:
    """Return a call's arguments as a mapping. Clients send them as JSON text."""
    if isinstance(arguments, str | None):
        try:
            arguments = json.loads(arguments or "{}")
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, Mapping):
        raise FieldError(field, "must be the text of a JSON object.")
    return arguments


def _read_call_id(given: Any, field: str, short_ids: bool) -> str:
    """Return a call's id. It is shortened by hashing, so that a call and its result still match."""
    call_id = _read_text(given, field)
    is_short = len(call_id) == _SHORT_ID_CHARACTERS and call_id.isalnum()
    if is_short or not short_ids:
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:_SHORT_ID_CHARACTERS]


def _read_text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise FieldError(field, "must be text.")
    return value
