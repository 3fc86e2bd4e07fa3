"""Fills a prompt from the columns of a row."""

import json
import re
from collections.abc import Mapping
from typing import Any

from outsize.errors import InputError
from outsize.utils.json_records import key_of

# A column's name has no double quote, so the braces of an example in JSON are plain text.
_PLACEHOLDER = r'\{(?P<name>[^{}"\n]*[^{}"\s][^{}"\n]*)\}'


class PromptTemplate:
    """Text in which `{name}` stands for a column. Names are compared as `key_of` has them.

    As in Python, `{{` and `}}` are single braces. But if there is no `{{`, then `}}` stays, since
    it is the end of nested JSON.
    """

    def __init__(self, text: str) -> None:
        escapes = r"\{\{|\}\}|" if "{{" in text else ""
        self._text = text
        self._pattern = re.compile(escapes + _PLACEHOLDER)
        names = (match["name"] for match in self._pattern.finditer(text))
        self.keys = list(dict.fromkeys(key_of(name) for name in names if name))
        """The columns that it uses."""
        if not self.keys:
            raise InputError(
                "--prompt-template names no column, so every row would get the same prompt. "
                "Put a column's name in single braces, as in 'Classify: {text}'."
            )

    def fill(self, fields: Mapping[str, Any]) -> str:
        """Return the prompt for a row whose `fields` have all of `keys`."""

        def replacement(match: re.Match[str]) -> str:
            return as_text(fields[key_of(match["name"])]) if match["name"] else match[0][0]

        return self._pattern.sub(replacement, self._text)


def as_text(value: Any) -> str:
    """Return a JSON value as a cell would hold it. Null is empty."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)
