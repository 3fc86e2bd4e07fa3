"""Writes the grammar that an answer must follow, in llguidance's dialect of Lark.

In that dialect, "text" is a literal, /text/ is a regular expression, <[5]> is the token with id 5,
and `%json` embeds a JSON schema. A name in capitals is a terminal, which may combine regular
expressions with & (and) and ~ (not). A `[lazy]` rule matches as little as it can.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from outsize.errors import FieldError
from outsize.inference.chat import harmony, xml_values
from outsize.inference.chat.formats import ARGUMENTS_MARKER, CALL_ID_MARKER, HARMONY, OutputFormat
from outsize.inference.chat.settings import ChatSettings
from outsize.inference.chat.tools import Tool

# With flexible whitespace, a weak model would write spaces for ever. These options also replace a
# schema's own, which could loosen it.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

_ANY_TEXT = "/(?s:.*)/"
_TEXT_THAT_IS_NOT_JSON = r"/\s*[^\s{\[](?s:.*)/"
_GAP_AFTER_REASONING = r"/[ \n]{1,2}/?"
_SHORT_CALL_ID = "/[A-Za-z0-9]{9}/"

_DEFINITION_KEYWORDS = ("$defs", "definitions")
_XML_TOP_LEVEL_KEYWORDS = xml_values.ANNOTATION_KEYWORDS | {
    "type",
    "properties",
    "required",
    "additionalProperties",
    *_DEFINITION_KEYWORDS,
}
_REF_OUTSIDE_DEFINITIONS = re.compile(r'"\$ref": "#(?!/\$defs/|/definitions/)')


def needs_grammar(output_format: OutputFormat, settings: ChatSettings) -> bool:
    """Return whether the request constrains its answer, by a schema or by limits on its calls."""
    if settings.schema is not None:
        return True
    if not output_format.tools:
        return False
    has_strict_tool = any(tool.strict for tool in output_format.tools)
    return settings.must_call or has_strict_tool or not settings.parallel_tool_calls


class GrammarBuilder:
    """Writes the rules for one request.

    Each private method returns a Lark expression for a part of the answer, and adds any named rules
    that the expression refers to. `special_ids` has the markers that are special tokens. No text
    matches those, so the grammar names them by id.
    """

    def __init__(
        self, output_format: OutputFormat, settings: ChatSettings, special_ids: Mapping[str, int]
    ) -> None:
        self._format = output_format
        self._call_format = output_format.call_format
        self._settings = settings
        self._special_ids = special_ids
        self._rules: list[str] = []

    def build(self) -> str:
        """Return the text of the grammar. Call it only once."""
        if self._call_format is HARMONY:
            start = self._harmony_answer()
        else:
            start = f"{self._reasoning()} ({self._content_or_calls()})"
        return "\n".join([f"start: {start}", *self._rules])

    def _add_rule(self, body: str, *, prefix: str = "rule", lazy: bool = False) -> str:
        """Add a rule, and return its name."""
        name = f"{prefix}{len(self._rules)}"
        attribute = "[lazy]" if lazy else ""
        self._rules.append(f"{name}{attribute}: {body}")
        return name

    def _json(self, schema: Any) -> str:
        """Match JSON that follows `schema`."""
        if not isinstance(schema, Mapping):
            schema = {"allOf": [schema]}
        return self._add_rule("%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS}))

    def _marker(self, marker: str) -> str:
        """Match a marker, be it a special token or plain text."""
        if marker in self._special_ids:
            return f"<[{self._special_ids[marker]}]>"
        return _literal(marker)

    def _text_without(self, marker: str) -> str:
        """Match any text that does not spell out `marker`."""
        escaped = re.escape(marker).replace("/", r"\/")
        return self._add_rule(f"{_ANY_TEXT} & ~/(?s:.*){escaped}(?s:.*)/", prefix="TEXT")

    def _text_through(self, marker: str, *, after: str = "") -> str:
        """Match the expression `after`, and then any text up to and including `marker`."""
        if marker in self._special_ids:
            return f"{after} {self._text_without(marker)}? {self._marker(marker)}"
        return self._add_rule(f"{after} {_ANY_TEXT} {_literal(marker)}", lazy=True)

    def _reasoning(self) -> str:
        """Match the reasoning, which is optional unless the prompt has opened it."""
        tags = self._format.reasoning_tags
        if tags is None:
            return ""
        if self._format.starts_in_reasoning:
            return f"{self._text_through(tags.closer)} {_GAP_AFTER_REASONING}"
        if not self._settings.may_think:
            return ""
        if tags.opener in self._special_ids:
            reasoning = f"{self._marker(tags.opener)} {self._text_through(tags.closer)}"
        else:
            reasoning = self._text_through(tags.closer, after=_literal(tags.opener))
        return f"({reasoning} {_GAP_AFTER_REASONING})?"

    def _content_or_calls(self) -> str:
        """Match all that follows the reasoning."""
        schema = self._settings.schema
        if not self._format.tools:
            return self._json(schema)
        opener = self._call_format.opener
        calls = self._calls()
        if self._settings.must_call:
            return f"{self._marker(opener)} {calls}"
        if schema is not None:
            return f"{self._marker(opener)} {calls} | {self._json(schema)}"
        if not opener:
            return f"{_TEXT_THAT_IS_NOT_JSON} | {calls}"
        content = self._text_without(opener) if opener in self._special_ids else _ANY_TEXT
        return f"{content}? | {self._text_through(opener)} {calls}"

    def _calls(self) -> str:
        """Match all that follows the first opener: one call, or several if they are allowed."""
        opener = self._call_format.opener
        closer = self._call_format.closer
        allows_several = (
            self._settings.parallel_tool_calls
            and self._settings.forced_tool is None
            and opener != ""
        )
        call = self._add_rule(" | ".join(self._call(tool) for tool in self._format.tools))
        if self._call_format.body == "list":
            items = f'{call} (", " {call})*' if allows_several else call
            return f'" "? "[" {items} "]"'
        if closer:
            call = self._add_rule(rf'"\n"? {call} "\n"? {self._marker(closer)}')
        if allows_several:
            return rf'{call} ("\n"? {self._marker(opener)} {call})*'
        return call

    def _call(self, tool: Tool) -> str:
        """Match the body of a call to `tool`."""
        if self._call_format.body == "xml":
            return self._xml_call(tool)
        arguments = self._json_arguments(tool)
        if self._call_format.body == "named":
            call_id = f"({self._marker(CALL_ID_MARKER)} {_SHORT_CALL_ID})?"
            return f"{_literal(tool.name)} {call_id} {self._marker(ARGUMENTS_MARKER)} {arguments}"
        head = f'{{"name": "{tool.name}", "{self._call_format.arguments_key}": '
        return f"{_literal(head)} {arguments} {_literal('}')}"

    def _enforces_schema_of(self, tool: Tool) -> bool:
        return tool.strict or self._settings.must_call

    def _json_arguments(self, tool: Tool) -> str:
        if self._enforces_schema_of(tool):
            return self._json(tool.parameters)
        return self._json({"type": "object"})

    def _harmony_answer(self) -> str:
        """Match gpt-oss's optional message of reasoning, and then one call or the final message."""
        start = self._marker(harmony.START)
        channel = self._marker(harmony.CHANNEL)
        message = self._marker(harmony.MESSAGE)
        constrain = self._marker(harmony.CONSTRAIN)

        alternatives = []
        for tool in self._format.tools:
            header = f'"commentary to=functions." {_literal(tool.name)} " " {constrain}? "json"'
            alternatives.append(f"{header} {message} {self._json_arguments(tool)}")
        if not self._settings.must_call:
            schema = self._settings.schema
            content = _ANY_TEXT if schema is None else self._json(schema)
            alternatives.append(f'"final" {message} {content}')

        analysis = f'{channel} "analysis" {message} {self._text_through(harmony.END)}'
        reasoning = f'({analysis} {start} "assistant")?' if self._settings.may_think else ""
        return f"{reasoning} {channel} ({' | '.join(alternatives)})"

    def _xml_call(self, tool: Tool) -> str:
        if self._enforces_schema_of(tool):
            parameters = self._xml_parameters(tool)
        else:
            any_value = self._text_through("</parameter>")
            parameters = rf'(/<parameter=[^>\n]+>\n/ {any_value} "\n")*'
        opening_tag = _literal(f"<function={tool.name}>")
        return rf'{opening_tag} "\n" {parameters} "</function>"'

    def _xml_parameters(self, tool: Tool) -> str:
        """Match the tool's parameters in the order of its schema."""
        _check_xml_schema(tool)
        required = tool.parameters.get("required", [])
        parameters = []
        for key, schema in tool.parameters.get("properties", {}).items():
            opening_tag = _literal(f"<parameter={key}>")
            parameter = rf'({opening_tag} "\n" {self._xml_value(schema, tool)} "\n")'
            parameters.append(parameter if key in required else f"{parameter}?")
        return " ".join(parameters)

    def _xml_value(self, schema: Any, tool: Tool) -> str:
        """Match a parameter's value and its closing tag."""
        if not xml_values.is_bare_text(schema):
            value = self._json(_standalone_schema(schema, tool))
            return rf'{value} "\n</parameter>"'
        if "enum" in schema:
            choices = " | ".join(_literal(f"{choice}\n</parameter>") for choice in schema["enum"])
            return f"({choices})"
        return self._text_through("</parameter>")


def _check_xml_schema(tool: Tool) -> None:
    """Refuse a schema that cannot be enforced one parameter at a time, as XML calls are."""
    field = tool.parameters_field
    if unsupported := tool.parameters.keys() - _XML_TOP_LEVEL_KEYWORDS:
        raise FieldError(
            field, f"{min(unsupported)} cannot be enforced at the top of this model's XML calls."
        )
    properties = tool.parameters.get("properties", {})
    required = tool.parameters.get("required", [])
    lists_properties = isinstance(required, list) and all(
        isinstance(key, str) and key in properties for key in required
    )
    if not lists_properties:
        raise FieldError(field, "required must be a list of its properties' names.")
    if not all(re.fullmatch(r"[^>\n]+", key) for key in properties):
        raise FieldError(field, "a property's name cannot be written in this model's XML calls.")


def _standalone_schema(schema: Any, tool: Tool) -> dict[str, Any]:
    """Return one parameter's schema, together with the tool's definitions that it may refer to."""
    parameters = tool.parameters
    definitions = {key: parameters[key] for key in _DEFINITION_KEYWORDS if key in parameters}
    if _REF_OUTSIDE_DEFINITIONS.search(json.dumps([schema, definitions])):
        raise FieldError(
            tool.parameters_field, "a $ref must point into $defs in this model's XML calls."
        )
    return {**definitions, "allOf": [schema]}


def _literal(text: str) -> str:
    """Return the Lark expression that matches exactly `text`."""
    return json.dumps(text, ensure_ascii=False) if text else ""
