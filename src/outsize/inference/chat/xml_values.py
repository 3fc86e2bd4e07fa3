"""Parameters in Qwen's XML calls, where only the schema tells text from JSON."""

import json
from collections.abc import Mapping
from typing import Any

NOTES = frozenset({"title", "description", "default", "examples", "$schema", "$comment"})
_PYTHON_WORDS = (
    ("True", True),
    ("False", False),
    ("None", None),
)  # as the templates write earlier calls


def is_bare_text(schema: Any) -> bool:
    """Whether any text is a value, or any of a list. A grammar has the others written as JSON."""
    if not isinstance(schema, Mapping) or schema.get("type") != "string":
        return False
    choices = schema.get("enum", [""])
    are_words = (
        isinstance(choices, list) and choices and all(isinstance(choice, str) for choice in choices)
    )
    return bool(are_words) and schema.keys() <= NOTES | {"type", "enum"}


def as_json(text: str, schema: Any) -> str:
    try:
        value = dict(_PYTHON_WORDS)[text] if text in dict(_PYTHON_WORDS) else json.loads(text)
        if isinstance(value, str) or not _takes_only_text(schema, or_null=value is not None):
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        pass
    return json.dumps(text, ensure_ascii=False)


def _takes_only_text(schema: Any, *, or_null: bool) -> bool:
    if not isinstance(schema, Mapping):
        return False
    if isinstance(options := schema.get("anyOf", schema.get("oneOf")), list):
        return all(_takes_only_text(option, or_null=or_null) for option in options)
    kinds = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    return all(kind == "string" or (or_null and kind == "null") for kind in kinds)
