"""Checks the tool definitions of a request, and picks those that the answer may call."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from outsize.errors import FieldError
from outsize.inference.chat.settings import ChatSettings

NAME_CHARACTER = "[A-Za-z0-9_.:-]"
"""A regular expression for one character of a tool's name."""
_MAX_NAME_CHARACTERS = 128
_NAME = re.compile(f"{NAME_CHARACTER}{{1,{_MAX_NAME_CHARACTERS}}}")


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    parameters: Mapping[str, Any]
    """The JSON schema of its arguments."""
    strict: bool
    """Whether a grammar must hold its arguments to that schema."""
    parameters_field: str
    """Where the request has the schema, for error messages."""
    definition: Mapping[str, Any]
    """The tool in OpenAI's chat form, which is what templates take."""


def callable_tools(settings: ChatSettings) -> list[Tool]:
    """Check all of a request's tools, and return those that its `tool_choice` allows."""
    tools = {tool.name: tool for tool in read_tools(settings.tools)}
    if settings.tool_choice not in ("auto", "none", "required"):
        raise FieldError("tool_choice", 'must be "auto", "none", "required" or a function.')
    if settings.forced_tool is not None:
        if settings.forced_tool not in tools:
            name = settings.forced_tool[:_MAX_NAME_CHARACTERS]
            raise FieldError("tool_choice", f"names {name!r}, which is not among the tools.")
        return [tools[settings.forced_tool]]
    if settings.must_call and not tools:
        raise FieldError("tool_choice", "requires a call, and there are no tools.")
    if settings.tool_choice == "none":
        return []
    return list(tools.values())


def read_tools(definitions: Sequence[Any]) -> list[Tool]:
    """Check definitions in the form of any of the three APIs, and return their tools."""
    tools: dict[str, Tool] = {}
    for index, definition in enumerate(definitions):
        function, field = _find_function(definition, f"tools[{index}]")
        tool = _read_function(function, field)
        if tool.name in tools:
            raise FieldError(f"{field}.name", f"another tool is named {tool.name} too.")
        tools[tool.name] = tool
    return list(tools.values())


def _find_function(definition: Any, field: str) -> tuple[Mapping[str, Any], str]:
    """Return the object that has a tool's name, and its field. Only OpenAI's chat API nests it."""
    match definition:
        case {"type": "function", "function": Mapping() as function}:
            return function, f"{field}.function"
        case {"type": "function", "name": _} | {"name": _, "input_schema": _}:
            return _without(definition, "type", "cache_control"), field
        case {"name": _} if "type" not in definition:
            return definition, field
        case {"type": "function"}:
            raise FieldError(f"{field}.function", "must be an object with a name.")
    raise FieldError(f"{field}.type", 'must be "function".')


def _without(definition: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in definition.items() if key not in keys}


def _read_function(function: Mapping[str, Any], field: str) -> Tool:
    name = function.get("name")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise FieldError(
            f"{field}.name",
            f"must be 1 to {_MAX_NAME_CHARACTERS} letters, digits or any of _ . : -",
        )
    if not isinstance(function.get("description"), str | None):
        raise FieldError(f"{field}.description", "must be text.")
    strict = function.get("strict")
    if not isinstance(strict, bool | None):
        raise FieldError(f"{field}.strict", "must be true or false.")
    schema_key = "input_schema" if "input_schema" in function else "parameters"
    parameters_field = f"{field}.{schema_key}"

    # Templates would print a null as `None`, and some fail without a description.
    shown = {
        "parameters" if key == schema_key else key: value
        for key, value in function.items()
        if value is not None
    }
    shown.setdefault("description", "")
    return Tool(
        name=name,
        parameters=_read_parameters(function.get(schema_key), parameters_field),
        strict=bool(strict),
        parameters_field=parameters_field,
        definition={"type": "function", "function": shown},
    )


def _read_parameters(schema: Any, field: str) -> Mapping[str, Any]:
    """Return the schema of a tool's arguments. A tool without one takes no arguments."""
    if schema is None or schema == {}:
        return {"type": "object", "properties": {}, "additionalProperties": False}
    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        raise FieldError(field, 'must be a JSON schema of type "object".')
    if not isinstance(schema.get("properties", {}), Mapping):
        raise FieldError(field, "its properties must be an object.")
    return {**schema, "type": "object"}
