"""Rewrites the messages of a dataset, in OpenAI's or ShareGPT's form, as a client would send them.

A server takes whatever role a template shows. Here an unknown role is refused, since it may be the
assistant under another name, whose turns would then go unlearned.
"""

import json
from collections.abc import Mapping
from typing import Any

from outsize.errors import InputError
from outsize.inference.chat.messages import Message
from outsize.utils.json_records import key_of

_NAMES_OF_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bard", "bing"),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "ipython"),
}
_ROLES = {name: role for role, names in _NAMES_OF_ROLES.items() for name in names}
_CALL_ROLES = ("function_call", "tool_call")  # Such a turn's text is the JSON of its calls.
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_WEIGHT_KEYS = ("weight", "train", "training", "loss", "loss_mask")
_PARTIAL_WEIGHT_KEYS = ("train_detail", "training_detail")
_MAX_QUOTED_CHARACTERS = 40


def normalize_fields(fields: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the fields that are not null, under names in one spelling."""
    return {key_of(name): value for name, value in fields.items() if value is not None}


def without_nulls(value: Any) -> Any:
    """Return a row of Arrow without the nulls that stand for the keys that only other rows have."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def parse_json(value: Any, name: str) -> Any:
    """Return the value of a field that may be written as JSON text, as it must be in a table."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False) if value.strip() else None
    except (ValueError, RecursionError):
        raise InputError(f"Its {name} must be a list or an object, or valid JSON.") from None


def read_turns(given: Any, name: str, *, takes_any_role: bool = False) -> list[Message]:
    """Return the messages in the field `name`. Raise `InputError` if it holds something else."""
    given = parse_json(given, name)
    if isinstance(given, Mapping):
        given = [given]
    if not isinstance(given, list) or not all(isinstance(turn, Mapping) for turn in given):
        raise InputError(
            f'Its {name} must be a list such as [{{"role": "user", "content": "Hello"}}].'
        )
    return [
        _read_turn(turn, f"message {number}", takes_any_role=takes_any_role)
        for number, turn in enumerate(given, 1)
    ]


def _read_turn(given: Mapping[Any, Any], name: str, *, takes_any_role: bool) -> Message:
    turn = {_SHAREGPT_KEYS.get(key, key): value for key, value in normalize_fields(given).items()}
    if "role" not in turn and "type" in turn:  # It is an item of OpenAI's Responses API.
        return turn
    has_something_to_say = turn.keys() & {"content", "tool_calls", "function_call"}
    if not isinstance(turn.get("role"), str) or not has_something_to_say:
        raise InputError(f"Its {name} needs a role and a content.")

    role = turn["role"].strip().lower()
    if role in _CALL_ROLES:
        calls = parse_json(turn.pop("content", None), name)
        turn["tool_calls"] = calls if isinstance(calls, list) else [calls]
        role = "assistant"
    if role not in _ROLES and not takes_any_role:
        raise InputError(
            f"Its {name} has the role {role[:_MAX_QUOTED_CHARACTERS]!r}. "
            f"Use one of {', '.join(_NAMES_OF_ROLES)}."
        )
    turn["role"] = _ROLES.get(role, role)

    if "tool_calls" in turn:
        turn["tool_calls"] = parse_json(turn["tool_calls"], f"{name}'s tool_calls")
    if turn["role"] == "tool" and not _is_text(turn.get("content")):
        turn["content"] = json.dumps(turn.get("content"), ensure_ascii=False, default=str)
    if not _take_weight(turn, name):
        turn["weight"] = 0
    return turn


def _is_text(content: Any) -> bool:
    if isinstance(content, list):
        return all(isinstance(part, Mapping) and "type" in part for part in content)
    return isinstance(content, str)


def _take_weight(turn: Message, name: str) -> bool:
    """Remove the keys that say whether a turn is to be learned, and return whether it is."""
    weights = [turn.pop(key) for key in _WEIGHT_KEYS if key in turn]
    has_partial_weights = any(turn.get(key) for key in _PARTIAL_WEIGHT_KEYS)
    if has_partial_weights or any(weight not in (0, 1) for weight in weights):
        raise InputError(
            f"The weight of its {name} must be 0 or 1. A turn is learned whole or not at all."
        )
    return all(weights)
