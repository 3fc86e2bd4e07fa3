"""Interprets the parameter values of tool calls that are written in tags.

A string is written there without quotes, so only the parameter's schema tells the text "12" from
the number 12.
"""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

ANNOTATION_KEYWORDS = frozenset(
    {"title", "description", "default", "examples", "$schema", "$comment"}
)
"""The keywords of JSON Schema that put no constraint on a value."""
_BARE_TEXT_KEYWORDS = ANNOTATION_KEYWORDS | {"type", "enum"}

CDATA_OPENER = "<![CDATA["
CDATA_CLOSER = "]]>"
MAX_DEPTH = 64
"""How deeply the lists and objects of a value are read."""

_EMPTY_VALUES: dict[str, Any] = {"array": [], "object": {}}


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
    value = as_value(text)
    # A nullable string may be null, but any other value of it is text.
    must_be_text = _takes_only_text(schema, ignore_null=value is not None)
    if must_be_text and not isinstance(value, str):
        value = text
    return json.dumps(value, ensure_ascii=False)


def as_value(text: str) -> Any:
    """Return the value that `text` spells, or else the text itself.

    Templates print the arguments of earlier calls in Python's spelling, and models copy that.
    """
    for parse in (json.loads, _parse_python):
        try:
            return json.loads(json.dumps(parse(text), allow_nan=False))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text


def nested_value(text: str, prefix: str, schema: Any, depth: int = 0) -> Any:
    """Return a value whose fields and items are tags too, as MiniMax-M3 writes them.

    Each tag follows `prefix`, and the items of a list are named `item`.
    """
    schema = schema if isinstance(schema, Mapping) else {}
    if not text:
        return _EMPTY_VALUES.get(str(schema.get("type")), "")
    children = _split_children(text, prefix) if depth < MAX_DEPTH else []
    if not children:
        return text if is_bare_text(schema) else json.loads(as_json(text, schema))
    if schema.get("type") != "object" and all(key == "item" for key, _ in children):
        return [nested_value(each, prefix, schema.get("items"), depth + 1) for _, each in children]
    properties = schema.get("properties")
    schemas = properties if isinstance(properties, Mapping) else {}
    return {key: nested_value(each, prefix, schemas.get(key), depth + 1) for key, each in children}


def _split_children(text: str, prefix: str) -> list[tuple[str, str]]:
    """Return the name and the inside of each outermost tag."""
    children = []
    depth = start = 0
    for tag in re.finditer(f"{re.escape(prefix)}<(/?)([^<>]+)>", text):
        is_closing, key = tag.groups()
        depth += -1 if is_closing else 1
        if is_closing and depth == 0:
            children.append((key, text[start : tag.start()]))
        elif not is_closing and depth == 1:
            start = tag.end()
    return children


def _parse_python(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # An unknown escape is no fault of the user's.
        return ast.literal_eval(text)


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
