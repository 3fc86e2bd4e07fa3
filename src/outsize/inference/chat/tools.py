"""The functions that a request offers, checked."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from outsize.errors import FieldError
from outsize.inference.chat.settings import ChatSettings

NAME_CHARACTER = "[A-Za-z0-9_.:-]"


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]
    strict: bool
    field: str
    """Where the request has its parameters."""


def offered_tools(settings: ChatSettings) -> list[Tool]:
    """Those that the answer may call."""
    tools: dict[str, Tool] = {}
    for at, given in enumerate(settings.tools):
        tool = _read_tool(given, f"tools[{at}]")
        if tools.setdefault(tool.name, tool) is not tool:
            raise FieldError(
                f"tools[{at}].function.name", f"another tool is named {tool.name} too."
            )
    if settings.tool_choice not in ("auto", "none", "required"):
        raise FieldError("tool_choice", 'must be "auto", "none", "required" or a function.')
    if settings.forced_tool is not None:
        if settings.forced_tool not in tools:
            raise FieldError(
                "tool_choice",
                f"names {settings.forced_tool[:128]!r}, which is not among the tools.",
            )
        return [tools[settings.forced_tool]]
    if settings.must_call and not tools:
        raise FieldError("tool_choice", "requires a call, and there are no tools.")
    return [] if settings.tool_choice == "none" else list(tools.values())


def _read_tool(given: Any, field: str) -> Tool:
    if not isinstance(given, Mapping) or given.get("type") != "function":
        raise FieldError(f"{field}.type", 'must be "function".')
    if not isinstance(function := given.get("function"), Mapping):
        raise FieldError(f"{field}.function", "must be an object with a name.")
    if not isinstance(name := function.get("name"), str) or not re.fullmatch(
        NAME_CHARACTER + "{1,128}", name
    ):
        raise FieldError(
            f"{field}.function.name", "must be 1 to 128 letters, digits or any of _ . : -"
        )
    if not isinstance(function.get("description"), str | None):
        raise FieldError(f"{field}.function.description", "must be text.")
    if not isinstance(function.get("strict"), bool | None):
        raise FieldError(f"{field}.function.strict", "must be true or false.")
    field += ".function.parameters"
    return Tool(
        name,
        _read_parameters(function.get("parameters"), field),
        bool(function.get("strict")),
        field,
    )


def _read_parameters(schema: Any, field: str) -> Mapping[str, Any]:
    if schema is None or schema == {}:
        return {"type": "object", "properties": {}, "additionalProperties": False}
    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        raise FieldError(field, 'must be a JSON schema of type "object".')
    if not isinstance(schema.get("properties", {}), Mapping):
        raise FieldError(field, "its properties must be an object.")
    return {**schema, "type": "object"}
