"""Reads messages in any client's form, and returns them in the form that chat templates expect.

It takes OpenAI's chat messages, the items of OpenAI's Responses API, Anthropic's content blocks and
transformers' own form. Each `field` argument is the path of a value in the request, such as
`messages[2].content`. Errors quote it.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from outsize.errors import FieldError

Message = dict[str, Any]
"""Has a `role` and a `content` that is text. An assistant's may have `reasoning_content` and
`tool_calls`, whose arguments are a mapping. A tool's has the `tool_call_id` of its call."""

BROKEN_ARGUMENTS_KEY = "invalid_json"
"""The one argument of an earlier call whose arguments were no JSON object. It holds their text."""

_ROLE_ALIASES = {"developer": "system", "function": "tool"}
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_READ_KEYS = {"role", "content", "type", "tool_calls", "function_call", *_REASONING_KEYS}
_ASSISTANT_ITEMS = ("reasoning", "function_call")


def read_messages(given_messages: Sequence[Any], field: str = "messages") -> list[Message]:
    """Check a conversation, and return it as a chat template takes it."""
    if not isinstance(given_messages, list | tuple) or not given_messages:
        raise FieldError(field, "must be a list of one or more messages.")
    messages: list[Message] = []
    previous_is_item = False
    for index, given in enumerate(given_messages):
        if not isinstance(given, Mapping):
            raise _not_a_message(f"{field}[{index}]")
        # In the Responses API, an answer's reasoning, its text and its calls are separate items.
        is_item = given.get("type") in _ASSISTANT_ITEMS
        for message in _read_item(given, f"{field}[{index}]"):
            if (is_item or previous_is_item) and _continues_answer(messages, message):
                messages[-1] = join_messages(messages[-1], message)
            else:
                messages.append(message)
        previous_is_item = is_item
    _pair_calls_with_results(messages)
    return messages


def join_messages(first: Message, second: Message) -> Message:
    """Return one message that has the text, the reasoning and the calls of two."""
    joined = second | first
    for key in ("content", "reasoning_content"):
        if key in joined:
            joined[key] = "\n\n".join(filter(None, (first.get(key), second.get(key))))
    if "tool_calls" in joined:
        joined["tool_calls"] = [*first.get("tool_calls", ()), *second.get("tool_calls", ())]
    return joined


def read_text(content: Any, field: str) -> str:
    """Return text, or a list of text parts joined by newlines, as one string."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise FieldError(field, "must be text, or a list of text parts.")
    return "\n".join(_read_part(part, f"{field}[{index}]") for index, part in enumerate(content))


def _not_a_message(field: str) -> FieldError:
    return FieldError(field, 'must be a dictionary such as {"role": "user", "content": "Hello"}.')


def _continues_answer(messages: Sequence[Message], message: Message) -> bool:
    return bool(messages) and messages[-1]["role"] == message["role"] == "assistant"


def _read_item(given: Mapping[str, Any], field: str) -> Iterator[Message]:
    """Yield the messages that one item of a conversation stands for."""
    if isinstance(given.get("role"), str):
        yield from _read_message(given, field)
    elif given.get("type") == "function_call":
        call = _make_call(given.get("call_id"), given, field)
        yield {"role": "assistant", "content": "", "tool_calls": [call]}
    elif given.get("type") == "function_call_output":
        yield _make_result(given, field, id_key="call_id", content_key="output")
    elif given.get("type") == "reasoning":
        if reasoning := _read_reasoning_item(given, field):
            yield {"role": "assistant", "content": "", "reasoning_content": reasoning}
    elif isinstance(given.get("type"), str) and given["type"] != "message":
        raise FieldError(
            f"{field}.type", "must be message, reasoning, function_call or function_call_output."
        )
    else:
        raise _not_a_message(field)


def _read_reasoning_item(given: Mapping[str, Any], field: str) -> str:
    """Return the text of a reasoning item or, if a client sends back only that, its summary."""
    key = "content" if given.get("content") else "summary"
    parts = given.get(key) or []
    if not isinstance(parts, list) or not all(isinstance(part, Mapping) for part in parts):
        raise FieldError(f"{field}.{key}", "must be a list of text parts.")
    return "\n".join(_require_text(part.get("text"), f"{field}.{key}") for part in parts)


def _read_message(given: Mapping[str, Any], field: str) -> Iterator[Message]:
    """Yield any tool results that a message holds as blocks, and then the message itself."""
    role = _ROLE_ALIASES.get(given["role"], given["role"])
    # A template may know keys of its own.
    message: Message = {
        key: value for key, value in given.items() if key not in _READ_KEYS and value is not None
    }
    for key in message.keys() & {"name", "tool_call_id"}:
        _require_text(message[key], f"{field}.{key}")
    blocks = _ContentBlocks(given.get("content"), f"{field}.content")
    message |= {"role": role, "content": "\n".join(blocks.texts)}
    if reasoning := _read_reasoning(given, field) or "\n".join(blocks.thoughts):
        message["reasoning_content"] = reasoning
    if calls := _read_calls(given, field) + blocks.calls:
        if role != "assistant":
            raise FieldError(f"{field}.tool_calls", "may only be in a message of the assistant's.")
        message["tool_calls"] = calls

    yield from blocks.results
    if blocks.texts or calls or not blocks.results:
        yield message


class _ContentBlocks:
    """A message's content, sorted by kind. Only Anthropic's blocks hold more than text."""

    def __init__(self, content: Any, field: str) -> None:
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self.calls: list[dict[str, Any]] = []
        self.results: list[Message] = []
        if isinstance(content, list):
            for index, block in enumerate(content):
                self._add(block, f"{field}[{index}]")
        else:
            self.texts.append(read_text(content, field))

    def _add(self, block: Any, field: str) -> None:
        match block:
            case {"type": "thinking"}:
                self.thoughts.append(_require_text(block.get("thinking"), f"{field}.thinking"))
            case {"type": "redacted_thinking"}:
                pass  # Only the service that encrypted it can read it.
            case {"type": "tool_use"}:
                self.calls.append(_make_call(block.get("id"), block, field, arguments_key="input"))
            case {"type": "tool_result"}:
                result = _make_result(block, field, id_key="tool_use_id", content_key="content")
                if block.get("is_error") and "error" not in result["content"].lower():
                    result["content"] = f"Error: {result['content']}"
                self.results.append(result)
            case _:
                self.texts.append(_read_part(block, field))


def _read_part(part: Any, field: str) -> str:
    if isinstance(part, str):
        return part
    part_type = part.get("type") if isinstance(part, Mapping) else None
    if not isinstance(part_type, str) or part_type not in _TEXT_PARTS:
        raise FieldError(f"{field}.type", 'must be "text". Images, audio and files are not read.')
    key = _TEXT_PARTS[part_type]
    return _require_text(part.get(key), f"{field}.{key}")


def _read_reasoning(given: Mapping[str, Any], field: str) -> str:
    for key in _REASONING_KEYS:
        if given.get(key):
            return _require_text(given[key], f"{field}.{key}")
    return ""


def _read_calls(given: Mapping[str, Any], field: str) -> list[dict[str, Any]]:
    if given.get("function_call"):  # This is the older spelling, for a single call.
        return [_make_call(None, given["function_call"], f"{field}.function_call")]
    given_calls = given.get("tool_calls") or []
    if not isinstance(given_calls, list) or not all(isinstance(c, Mapping) for c in given_calls):
        raise FieldError(f"{field}.tool_calls", "must be a list of objects.")
    return [
        _make_call(
            call.get("id"), call.get("function", call), f"{field}.tool_calls[{index}].function"
        )
        for index, call in enumerate(given_calls)
    ]


def _make_call(
    call_id: Any, function: Any, field: str, arguments_key: str = "arguments"
) -> dict[str, Any]:
    if not isinstance(function, Mapping):
        raise FieldError(field, "must be an object with a name and arguments.")
    if not isinstance(call_id, str | None):
        raise FieldError(field, "its id must be text.")
    name = _require_text(function.get("name"), f"{field}.name")
    arguments = read_arguments(function.get(arguments_key))
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def read_arguments(given: Any) -> Mapping[str, Any]:
    """Return a call's arguments as a mapping. OpenAI's clients send them as JSON text.

    A model may have written them badly, or been cut short. A client sends that call again with
    every later turn, so refusing it would end the conversation.
    """
    if isinstance(given, Mapping):
        return given
    if not given:
        return {}
    text = given if isinstance(given, str) else json.dumps(given, default=str)
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        arguments = None
    return arguments if isinstance(arguments, dict) else {BROKEN_ARGUMENTS_KEY: text}


def _make_result(given: Mapping[str, Any], field: str, *, id_key: str, content_key: str) -> Message:
    return {
        "role": "tool",
        "content": read_text(given.get(content_key), f"{field}.{content_key}"),
        "tool_call_id": _require_text(given.get(id_key), f"{field}.{id_key}"),
    }


def _pair_calls_with_results(messages: Sequence[Message]) -> None:
    """Give every call an id, and every result its call's id and name, in place.

    A result with no id answers the earliest call of the last turn that has none yet.
    """
    num_calls = 0
    unanswered: dict[str, str] = {}  # the name of each tool, by its call's id
    for message in messages:
        if "tool_calls" in message:
            unanswered.clear()
        for call in message.get("tool_calls", ()):
            num_calls += 1
            call["id"] = call["id"] or f"call{num_calls:05}"
            unanswered[call["id"]] = call["function"]["name"]
        if message["role"] == "tool":
            call_id = message.setdefault("tool_call_id", next(iter(unanswered), ""))
            if call_id in unanswered:
                message.setdefault("name", unanswered.pop(call_id))


def _require_text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise FieldError(field, "must be text.")
    return value
