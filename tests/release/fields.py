"""Compare JSON documents and Python objects with their recorded fields.

A field is named by its path, such as `parts[].tier`, where `[]` stands for the items of a list.
"""

import re

_TYPES = {
    "null": type(None),
    "boolean": bool,
    "integer": int,
    "number": float,
    "string": str,
    "array": list | tuple,
}


def type_name(value):
    """Return the JSON type of a value.

    A named tuple counts as an object, since it is read by name.
    """
    if hasattr(value, "_fields"):
        return "object"
    return next((name for name, kind in _TYPES.items() if isinstance(value, kind)), "object")


def values_at(document, path):
    """Return every value at `path`, whose names are keys or attributes.

    The list is empty if there is none.
    """
    values = [document]
    for name in re.findall(r"\[\]|[^.\[]+", path):
        values = [child for value in values for child in _children(value, name)]
    return values


def _children(value, name):
    if name == "[]":
        return value if type_name(value) == "array" else []
    if isinstance(value, dict):
        return [value[name]] if name in value else []
    return [getattr(value, name)] if hasattr(value, name) else []


def differences(document, recorded):
    """List the recorded fields that `document` lacks or has changed. It may have more fields."""
    problems = []
    for path, types in recorded["fields"].items():
        found_types = {type_name(value) for value in values_at(document, path)}
        allowed_types = set(types.split(" or "))
        if "number" in allowed_types:
            allowed_types.add("integer")
        if not found_types:
            problems.append(f"{path} is missing")
        elif types != "any" and not found_types <= allowed_types:
            problems.append(f"{path} was {types}, and is {' or '.join(sorted(found_types))}")
    for path, values in recorded.get("values", {}).items():
        found_values = values_at(document, path)
        problems += [
            f"{path} is no longer {value!r}" for value in values if value not in found_values
        ]
    return problems
