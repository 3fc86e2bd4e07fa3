"""Interprets the parameter values of Qwen's XML tool calls.

A string is written there without quotes, so only the parameter's schema tells the text "12" from
the number 12.
"""

import json
from collections.abc import Mapping
from typing import Any

ANNOTATION_KEYWORDS = frozenset(
    {"title", "description", "default", "examples", "$schema", "$comment"}
)
"""The keywords of JSON Schema that put no constraint on a value."""
_BARE_TEXT_KEYWORDS = ANNOTATION_KEYWORDS | {"type", "enum"}
# Templates print the arguments of earlier calls in Python's spelling, and models copy that.
_PYTHON_LITERALS = {"True": True, "False": False, "None": None}


def is_bare_text(schema: Any) -> bool:
    """Return whether values of this schema are written without quotes.

    That is so if it allows any string, or any of a list of strings. A grammar makes the model write
    all other values as JSON.
    """
    if not isinstance(schema, Mapping) or schema.get("type") != "string":
        return False
    if "enum" in schema and not _is_list_of_strings(schema["enum"]):
        return False
    return schema.keys() <= _BARE_TEXT_KEYWORDS


def as_json(text: str, schema: Any) -> str:
    """Return the JSON for a value that the model wrote as `text`.

    It becomes a string if it does not parse, or if the schema would take nothing else.
    """
    try:
        value = _PYTHON_LITERALS[text] if text in _PYTHON_LITERALS else json.loads(text)
        # A nullable string may be null, but any other value of it is text.
        must_be_text = _takes_only_text(schema, ignore_null=value is not None)
        if isinstance(value, str) or not must_be_text:
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        pass
    return json.dumps(text, ensure_ascii=False)


def _is_list_of_strings(choices: Any) -> bool:
    """Return whether `choices` is a list of one or more strings."""
    if not isinstance(choices, list) or not choices:
        return False
    return all(isinstance(choice, str) for choice in choices)


def _takes_only_text(schema: Any, *, ignore_null: bool) -> bool:
    """Return whether every type that the schema allows is `string`, or an ignored `null`."""
    if not isinstance(schema, Mapping):
        return False
    alternatives = schema.get("anyOf", schema.get("oneOf"))
    if isinstance(alternatives, list):
        return all(_takes_only_text(each, ignore_null=ignore_null) for each in alternatives)
    stated = schema.get("type")
    types = stated if isinstance(stated, list) else [stated]
    text_types = ("string", "null") if ignore_null else ("string",)
    return all(name in text_types for name in types)
