"""What an answer must look like, written in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from outsize.errors import FieldError
from outsize.inference.chat import harmony, xml_values
from outsize.inference.chat.formats import ARGUMENTS_MARKER, HARMONY, ID_MARKER, OutputFormat
from outsize.inference.chat.settings import ChatSettings
from outsize.inference.chat.tools import Tool

# A weak model would write blanks for ever. These also replace a schema's own options, which could loosen it.
_JSON_OPTIONS = (
    ("whitespace_flexible", False),
    ("item_separator", ", ?"),
    ("key_separator", ": ?"),
)
_ANY, _GAP = "/(?s:.*)/", r"/[ \n]{1,2}/?"
_DEFINITIONS = ("$defs", "definitions")
_XML_KEYWORDS = xml_values.NOTES | {
    "type",
    "properties",
    "required",
    "additionalProperties",
    *_DEFINITIONS,
}


def needs_rules(layout: OutputFormat, settings: ChatSettings) -> bool:
    limits_calls = (
        settings.must_call
        or not settings.parallel_tool_calls
        or any(tool.strict for tool in layout.tools)
    )
    return settings.schema is not None or (bool(layout.tools) and limits_calls)


class GrammarBuilder:
    """`special_ids` has the markers that are special tokens, which no text matches."""

    def __init__(
        self, layout: OutputFormat, settings: ChatSettings, special_ids: Mapping[str, int]
    ) -> None:
        self._layout, self._settings, self._special_ids = layout, settings, special_ids
        self._lines: list[str] = []

    def write(self) -> str:
        start = (
            self._channels()
            if self._layout.calls is HARMONY
            else f"{self._thought()} ({self._answer()})"
        )
        return "\n".join([f"start: {start}", *self._lines])

    def _rule(self, body: str, *, name: str = "rule", lazy: bool = False) -> str:
        name += str(len(self._lines))
        self._lines.append(f"{name}{'[lazy]' if lazy else ''}: {body}")
        return name

    def _json(self, schema: Any) -> str:
        schema = schema if isinstance(schema, Mapping) else {"allOf": [schema]}
        return self._rule("%json " + json.dumps({**schema, "x-guidance": dict(_JSON_OPTIONS)}))

    def _marker(self, marker: str) -> str:
        return (
            f"<[{self._special_ids[marker]}]>" if marker in self._special_ids else _literal(marker)
        )

    def _text_without(self, marker: str) -> str:
        escaped = re.escape(marker).replace("/", r"\/")
        return self._rule(f"{_ANY} & ~/(?s:.*){escaped}(?s:.*)/", name="TEXT")

    def _text_through(self, marker: str, lead: str = "") -> str:
        if marker in self._special_ids:
            return f"{lead} {self._text_without(marker)}? {self._marker(marker)}"
        return self._rule(f"{lead} {_ANY} {_literal(marker)}", lazy=True)

    def _thought(self) -> str:
        if not (tags := self._layout.thought):
            return ""
        if self._layout.starts_in_thought:
            return f"{self._text_through(tags.closer)} {_GAP}"
        if not self._settings.think:
            return ""
        if tags.opener in self._special_ids:
            return f"({self._marker(tags.opener)} {self._text_through(tags.closer)} {_GAP})?"
        return f"({self._text_through(tags.closer, _literal(tags.opener))} {_GAP})?"

    def _answer(self) -> str:
        schema, opener = self._settings.schema, self._layout.calls.opener
        if not self._layout.tools:
            return self._json(schema)
        calls = self._calls()
        if self._settings.must_call:
            return f"{self._marker(opener)} {calls}"
        if schema is not None:
            return f"{self._marker(opener)} {calls} | {self._json(schema)}"
        if not opener:
            return rf"/\s*[^\s{{\[](?s:.*)/ | {calls}"
        text = self._text_without(opener) if opener in self._special_ids else _ANY
        return f"{text}? | {self._text_through(opener)} {calls}"

    def _calls(self) -> str:
        """All that follows the first opener."""
        form, settings = self._layout.calls, self._settings
        call = self._rule(" | ".join(self._call(tool) for tool in self._layout.tools))
        many = settings.parallel_tool_calls and settings.forced_tool is None and bool(form.opener)
        if form.body == "list":
            return f'" "? "[" {call} (", " {call})* "]"' if many else f'" "? "[" {call} "]"'
        if form.closer:
            call = self._rule(rf'"\n"? {call} "\n"? {self._marker(form.closer)}')
        return rf'{call} ("\n"? {self._marker(form.opener)} {call})*' if many else call

    def _call(self, tool: Tool) -> str:
        form = self._layout.calls
        if form.body == "xml":
            parameters = (
                self._xml_parameters(tool)
                if self._is_enforced(tool)
                else self._any_xml_parameters()
            )
            return rf'{_literal(f"<function={tool.name}>")} "\n" {parameters} "</function>"'
        arguments = self._arguments(tool)
        if form.body == "named":
            call_id = f"({self._marker(ID_MARKER)} /[A-Za-z0-9]{{9}}/)?"
            return f"{_literal(tool.name)} {call_id} {self._marker(ARGUMENTS_MARKER)} {arguments}"
        head = f'{{"name": "{tool.name}", "{form.arguments_key}": '
        return f'{_literal(head)} {arguments} "}}"'

    def _is_enforced(self, tool: Tool) -> bool:
        return tool.strict or self._settings.must_call

    def _arguments(self, tool: Tool) -> str:
        return self._json(tool.parameters if self._is_enforced(tool) else {"type": "object"})

    def _channels(self) -> str:
        start, channel, message = map(
            self._marker, (harmony.START, harmony.CHANNEL, harmony.MESSAGE)
        )
        as_json, schema = (
            f'{self._marker(harmony.CONSTRAIN)}? "json" {message}',
            self._settings.schema,
        )
        answers = [
            f'"commentary to=functions." {_literal(tool.name)} " " {as_json} {self._arguments(tool)}'
            for tool in self._layout.tools
        ]
        if not self._settings.must_call:
            answers.append(f'"final" {message} {_ANY if schema is None else self._json(schema)}')
        thought = f'({channel} "analysis" {message} {self._text_through(harmony.END)} {start} "assistant")?'
        return f"{thought if self._settings.think else ''} {channel} ({' | '.join(answers)})"

    def _any_xml_parameters(self) -> str:
        return rf'(/<parameter=[^>\n]+>\n/ {self._text_through("</parameter>")} "\n")*'

    def _xml_parameters(self, tool: Tool) -> str:
        properties, required = (
            tool.parameters.get("properties", {}),
            tool.parameters.get("required", []),
        )
        if unknown := sorted(tool.parameters.keys() - _XML_KEYWORDS):
            raise FieldError(
                tool.field, f"{unknown[0]} cannot be enforced at the top of this model's XML calls."
            )
        if not isinstance(required, list) or not all(
            isinstance(key, str) and key in properties for key in required
        ):
            raise FieldError(tool.field, "required must be a list of its properties' names.")
        if not all(re.fullmatch(r"[^>\n]+", key) for key in properties):
            raise FieldError(
                tool.field, "a property's name cannot be written in this model's XML calls."
            )
        return " ".join(
            rf'({_literal(f"<parameter={key}>")} "\n" {self._xml_value(schema, tool)} "\n")'
            + "?" * (key not in required)
            for key, schema in properties.items()
        )

    def _xml_value(self, schema: Any, tool: Tool) -> str:
        if not xml_values.is_bare_text(schema):
            shared = {key: tool.parameters[key] for key in _DEFINITIONS if key in tool.parameters}
            if re.search(r'"\$ref": "#(?!/\$defs/|/definitions/)', json.dumps([schema, shared])):
                raise FieldError(
                    tool.field, "a $ref must point into $defs in this model's XML calls."
                )
            return rf'{self._json({**shared, "allOf": [schema]})} "\n</parameter>"'
        if "enum" in schema:
            return (
                "("
                + " | ".join(_literal(f"{choice}\n</parameter>") for choice in schema["enum"])
                + ")"
            )
        return self._text_through("</parameter>")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""
