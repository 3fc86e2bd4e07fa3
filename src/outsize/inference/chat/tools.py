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


def callable_tools(settings: ChatSettings) -> list[Tool]:
    """Check all of a request's tools, and return those that its `tool_choice` allows."""
    tools = _read_tools(settings.tools)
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


def _read_tools(definitions: Sequence[Any]) -> dict[str, Tool]:
    """Check the definitions, and return the tools by name."""
    tools: dict[str, Tool] = {}
    for index, definition in enumerate(definitions):
        field = f"tools[{index}]"
        tool = _read_tool(definition, field)
        if tool.name in tools:
            raise FieldError(f"{field}.function.name", f"another tool is named {tool.name} too.")
        tools[tool.name] = tool
    return tools


def _read_tool(definition: Any, field: str) -> Tool:
    if not isinstance(definition, Mapping) or definition.get("type") != "function":
        raise FieldError(f"{field}.type", 'must be "function".')
    function = definition.get("function")
    if not isinstance(function, Mapping):
        raise FieldError(f"{field}.function", "must be an object with a name.")
    name = function.get("name")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise FieldError(
            f"{field}.function.name",
            f"must be 1 to {_MAX_NAME_CHARACTERS} letters, digits or any of _ . : -",
        )
    if not isinstance(function.get("description"), str | None):
        raise FieldError(f"{field}.function.description", "must be text.")
    strict = function.get("strict")
    if not isinstance(strict, bool | None):
        raise FieldError(f"{field}.function.strict", "must be true or false.")
    parameters_field = f"{field}.function.parameters"
    return Tool(
        name=name,
        parameters=_read_parameters(function.get("parameters"), parameters_field),
        strict=bool(strict),
        parameters_field=parameters_field,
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
