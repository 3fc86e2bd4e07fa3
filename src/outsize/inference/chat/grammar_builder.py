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
from outsize.inference.chat.formats import KeywordArguments, OutputFormat, TaggedArguments
from outsize.inference.chat.patterns import LABEL, NAME
from outsize.inference.chat.settings import ChatSettings
from outsize.inference.chat.tools import Tool

# With flexible whitespace, a weak model would write spaces for ever. These options also replace a
# schema's own, which could loosen it.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

_ANY_TEXT = "/(?s:.*)/"
_TEXT_THAT_IS_NOT_JSON = r"/\s*[^\s{\[](?s:.*)/"
_GAP_AFTER_REASONING = r"/[ \n]{1,2}/?"
_NOTHING = '""'
_TAGGED_KEY = r'/[^<>"\n\/][^<>"\n]*/'
_ANY_TAG = "/<[^<>]+>/"
_BARE_KEY = r"/[A-Za-z0-9_.$@+-]+/"
_QUOTED_TEXT = r"""/"[^"]*"|'[^']*'/"""
_LABEL = "/[A-Za-z0-9_-]{1,40}/"
_FIRST_MARKER = re.compile(rf"[^\s{{{NAME}{LABEL}]*?(?=\[\s*[{{{NAME}]|[\s{{{NAME}{LABEL}]|$)")

_DEFINITION_KEYWORDS = ("$defs", "definitions")
_TOP_LEVEL_KEYWORDS = xml_values.ANNOTATION_KEYWORDS | {
    "type",
    "properties",
    "required",
    "additionalProperties",
    *_DEFINITION_KEYWORDS,
}
_REF_OUTSIDE_DEFINITIONS = re.compile(r'"\$ref": "#(?!/\$defs/|/definitions/)')


def needs_grammar(output_format: OutputFormat, settings: ChatSettings) -> bool:
    """Return whether the request constrains its answer, by a schema or by limits on its calls."""
    limits_calls = bool(output_format.tools) and not settings.parallel_tool_calls
    return limits_calls or enforces_a_schema(output_format, settings)


def enforces_a_schema(output_format: OutputFormat, settings: ChatSettings) -> bool:
    """Return whether a grammar has any of the request's schemas, and not just the calls' syntax."""
    has_strict_tool = any(tool.strict for tool in output_format.tools)
    return settings.schema is not None or settings.must_call or has_strict_tool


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
        self._argument_rules: dict[str, str] = {}
        used_tokens = [
            token for token in special_ids if any(token in text for text in output_format.patterns)
        ]
        separators = [*sorted(used_tokens, key=len, reverse=True), LABEL]
        self._separator = re.compile(f"({'|'.join(map(re.escape, separators))})")

    def build(self) -> str:
        """Return the text of the grammar. Call it only once."""
        if self._format.is_harmony:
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

    def _marker(self, pattern: str) -> str:
        """Match a pattern that has no `NAME`. It may mix special tokens and plain text.

        Its newlines are optional, since a call with no arguments often has fewer.
        """
        expressions = []
        for piece in self._pieces(pattern):
            if piece in self._special_ids:
                expressions.append(f"<[{self._special_ids[piece]}]>")
            elif piece == LABEL:
                expressions.append(_LABEL)
            else:
                # The lexer never goes back, so one literal must not run on past the end of another.
                for text in re.findall(r"\s|\S+", piece):
                    expressions.append(r'"\n"?' if text == "\n" else _literal(text))
        return " ".join(expressions)

    def _pieces(self, pattern: str) -> list[str]:
        """Split a pattern into special tokens, labels, and the plain text between them."""
        return [piece for piece in self._separator.split(pattern) if piece]

    def _optional(self, pattern: str) -> str:
        return f"({self._marker(pattern)})?" if pattern else ""

    def _text_without(self, marker: str) -> str:
        """Match any text that does not spell out `marker`."""
        escaped = re.escape(marker).replace("/", r"\/")
        return self._add_rule(f"{_ANY_TEXT} & ~/(?s:.*){escaped}(?s:.*)/", prefix="TEXT")

    def _text_through(self, marker: str, *, after: str = "") -> str:
        """Match the pattern `after`, and then any text up to and including the pattern `marker`."""
        first, *rest = self._pieces(marker)
        if first in self._special_ids:
            return f"{self._marker(after)} {self._text_without(first)}? {self._marker(marker)}"
        # A lazy rule is one lexeme, so only plain text can be a part of it.
        leading = self._pieces(after)
        is_plain = leading and leading[-1] not in self._special_ids and leading[-1] != LABEL
        plain_start = _literal(leading.pop()) if is_plain else ""
        text = self._add_rule(f"{plain_start} {_ANY_TEXT} {_literal(first)}", lazy=True)
        return f"{self._marker(''.join(leading))} {text} {self._marker(''.join(rest))}"

    def _reasoning(self) -> str:
        """Match the reasoning, which is optional unless the prompt has opened it."""
        tags = self._format.reasoning_tags
        if tags is None:
            return ""
        if self._format.starts_in_reasoning:
            return f"{self._text_through(tags.closer)} {_GAP_AFTER_REASONING}"
        if not self._settings.may_think:
            return ""
        gap = r'"\n"?' if tags.opener in self._special_ids else ""
        reasoning = self._text_through(tags.closer, after=tags.opener)
        return f"({gap} {reasoning} {_GAP_AFTER_REASONING})?"

    def _content_or_calls(self) -> str:
        """Match all that follows the reasoning."""
        schema = self._settings.schema
        alternatives = []
        if self._format.tools:
            alternatives.append(self._calls(self._call_format.head))
        if self._settings.must_call:
            return alternatives[0]
        if schema is None:
            return self._free_content_or(alternatives[0])
        opener = self._optional(self._format.content_opener.rstrip())
        closer = self._optional(self._format.content_closer)
        return " | ".join([*alternatives, f"{opener} {self._json(schema)} {closer}"])

    def _free_content_or(self, calls_alone: str) -> str:
        """Match any content, with or without calls after it, or else `calls_alone`."""
        opener = self._marker(self._format.content_opener.rstrip())
        closer = self._optional(self._format.content_closer)
        head = self._call_format.head_after_content
        marker = self._first_marker(head)
        if not marker:
            return f"{calls_alone} | {opener} {_TEXT_THAT_IS_NOT_JSON} {closer}"
        content = self._text_without(marker) if marker in self._special_ids else _ANY_TEXT
        calls = f"{self._text_through(marker)} {self._calls(head.removeprefix(marker))}"
        content_first = f"{opener} ({content}? {closer} | {calls})"
        return f"{calls_alone} | {content_first}" if opener else content_first

    def _first_marker(self, head: str) -> str:
        """Return the start of a head, after which the text can only be a call."""
        first_piece = self._pieces(head)[0]
        if first_piece in self._special_ids:
            return first_piece
        match = _FIRST_MARKER.match(first_piece)
        return match[0] if match else ""

    def _calls(self, head: str) -> str:
        """Match the pattern `head` and one call, or several if they are allowed."""
        between = self._call_format.between
        expression = self._call(head)
        if between and self._settings.parallel_tool_calls and self._settings.forced_tool is None:
            expression += f" ({self._call(between)})*"
        return expression + " " + self._marker(self._call_format.tail + "\n")

    def _call(self, head: str) -> str:
        """Match the pattern `head` with any tool's name, and that tool's arguments."""
        before_name, _, after_name = head.partition(NAME)
        alternatives = []
        for tool in self._format.tools:
            name = self._marker(tool.name + after_name.replace(NAME, tool.name))
            alternatives.append(f"{name} {self._arguments(tool)}")
        return f"{self._marker(before_name)} {self._add_rule(' | '.join(alternatives))}"

    def _arguments(self, tool: Tool) -> str:
        """Match a tool's arguments. All the tools whose schemas are not enforced share a rule."""
        key = tool.name if self._enforces_schema_of(tool) else ""
        if key not in self._argument_rules:
            match self._call_format.arguments:
                case TaggedArguments() as syntax:
                    expression = self._tagged_arguments(tool, syntax)
                case KeywordArguments() as syntax:
                    expression = self._keyword_arguments(tool, syntax)
                case None:
                    expression = self._json_arguments(tool)
            self._argument_rules[key] = self._add_rule(expression or _NOTHING)
        return self._argument_rules[key]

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
            recipient = f'" to=functions." {_literal(tool.name)}'
            header = f'{channel} "commentary" {recipient} | {recipient} {channel} "commentary"'
            content_type = f'" " {constrain}? " "? "json"'
            alternatives.append(f"({header}) {content_type} {message} {self._json_arguments(tool)}")
        if not self._settings.must_call:
            schema = self._settings.schema
            content = _ANY_TEXT if schema is None else self._json(schema)
            alternatives.append(f'{channel} "final" {message} {content}')

        analysis = f'{channel} "analysis" {message} {self._text_through(harmony.END)}'
        reasoning = f'({analysis} {start} "assistant")?' if self._settings.may_think else ""
        return f"{reasoning} ({' | '.join(alternatives)})"

    def _tagged_arguments(self, tool: Tool, syntax: TaggedArguments) -> str:
        if not self._enforces_schema_of(tool):
            before_key, _, after_key = syntax.value_opener.partition(NAME)
            if syntax.nesting_prefix:
                return f"({_ANY_TAG} {self._text_through(syntax.nesting_prefix)})*"
            value = self._text_through(syntax.closer.lstrip(), after=after_key)
            argument = f"{self._marker(before_key)} {_TAGGED_KEY} {value}"
            return self._any_number_of(argument, syntax.separator)
        arguments = {
            key: self._tagged_argument(key, schema, tool, syntax)
            for key, schema in _properties_of(tool).items()
        }
        return self._in_order(arguments, tool, syntax.separator)

    def _tagged_argument(self, key: str, schema: Any, tool: Tool, syntax: TaggedArguments) -> str:
        closer = syntax.closer.replace(NAME, key)
        if xml_values.is_bare_text(schema):
            return self._text(schema, syntax.text_opener.replace(NAME, key), closer)
        opener = syntax.value_opener.replace(NAME, key)
        value = self._json(_standalone_schema(schema, tool))
        return f"{self._marker(opener)} {value} {self._marker(closer)}"

    def _keyword_arguments(self, tool: Tool, syntax: KeywordArguments) -> str:
        """Match arguments whose values are JSON, unless they are text in quotes of their own."""
        has_own_quotes = len(syntax.quote) > 1
        if not self._enforces_schema_of(tool):
            value = self._keyword_value(syntax)
            argument = f"{_BARE_KEY} {_literal(syntax.assignment)} {value}"
            return self._any_number_of(argument, syntax.separator)
        arguments = {}
        for key, schema in _properties_of(tool).items():
            opener = key + syntax.assignment
            if not xml_values.is_bare_text(schema):
                arguments[key] = (
                    f"{_literal(opener)} {self._json(_standalone_schema(schema, tool))}"
                )
            elif has_own_quotes or "enum" in schema:
                arguments[key] = self._text(schema, opener + syntax.quote, syntax.quote)
            else:
                arguments[key] = f"{_literal(opener)} {_QUOTED_TEXT}"
        return self._in_order(arguments, tool, syntax.separator)

    def _keyword_value(self, syntax: KeywordArguments) -> str:
        """Match any value, with strings in the format's quotes and with keys that need none."""
        text = _QUOTED_TEXT
        if len(syntax.quote) > 1:
            text = self._text_through(syntax.quote, after=syntax.quote)
        value = f"rule{len(self._rules)}"  # This is the name of the next rule, which is recursive.
        items = self._any_number_of(value, ",", gap='" "?')
        fields = self._any_number_of(f'({_BARE_KEY} | {text}) ":" " "? {value}', ",", gap='" "?')
        return self._add_rule(f'{text} | {_BARE_KEY} | "[" {items} "]" | "{{" {fields} "}}"')

    def _text(self, schema: Mapping[str, Any], opener: str, closer: str) -> str:
        """Match a string without escapes between two patterns."""
        if "enum" not in schema:
            return self._text_through(closer.lstrip(), after=opener)
        choices = " | ".join(self._marker(opener + choice + closer) for choice in schema["enum"])
        return f"({choices})"

    def _any_number_of(self, item: str, separator: str, gap: str = "") -> str:
        return f"({item} ({_literal(separator)} {gap} {item})*)?"

    def _in_order(self, arguments: Mapping[str, str], tool: Tool, separator: str) -> str:
        """Match the arguments in the order of the tool's schema, and all the required ones."""
        required = tool.parameters.get("required", [])
        # `first` matches the later arguments if none has been written yet, and `rest` if one has.
        first = rest = ""
        for key, expression in reversed(list(arguments.items())):
            argument = self._add_rule(expression)
            if key in required:
                first = self._add_rule(f"{argument} {rest}")
                rest = self._add_rule(f"{_literal(separator)} {argument} {rest}")
            else:
                first = self._add_rule(f"{argument} {rest} | {first or _NOTHING}")
                rest = self._add_rule(f"({_literal(separator)} {argument})? {rest}")
        return first


def _properties_of(tool: Tool) -> Mapping[str, Any]:
    """Return each parameter's schema, or refuse a tool that cannot be enforced one at a time."""
    field = tool.parameters_field
    if unsupported := tool.parameters.keys() - _TOP_LEVEL_KEYWORDS:
        raise FieldError(
            field, f"{min(unsupported)} cannot be enforced at the top of this model's calls."
        )
    properties = tool.parameters.get("properties", {})
    required = tool.parameters.get("required", [])
    lists_properties = isinstance(required, list) and all(
        isinstance(key, str) and key in properties for key in required
    )
    if not lists_properties:
        raise FieldError(field, "required must be a list of its properties' names.")
    if not all(re.fullmatch(r'[^<>"\n]+', key) for key in properties):
        raise FieldError(field, "a property's name cannot be written in this model's calls.")
    return dict(properties)


def _standalone_schema(schema: Any, tool: Tool) -> dict[str, Any]:
    """Return one parameter's schema, together with the tool's definitions that it may refer to."""
    parameters = tool.parameters
    definitions = {key: parameters[key] for key in _DEFINITION_KEYWORDS if key in parameters}
    if _REF_OUTSIDE_DEFINITIONS.search(json.dumps([schema, definitions])):
        raise FieldError(
            tool.parameters_field, "a $ref must point into $defs in this model's calls."
        )
    return {**definitions, "allOf": [schema]}


def _literal(text: str) -> str:
    """Return the Lark expression that matches exactly `text`."""
    return json.dumps(text, ensure_ascii=False) if text else ""
