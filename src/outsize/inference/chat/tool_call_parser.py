"""Parses tool calls in every format but Harmony, and streams their arguments as JSON.

A delta that was sent cannot be taken back. So a call is announced only once the name of a known
tool and the start of its arguments have arrived. Whatever only looks like a call stays content.
"""

import json
from collections.abc import Callable
from typing import Any

from outsize.inference.chat import xml_values
from outsize.inference.chat.deltas import CallArguments, Delta, start_call
from outsize.inference.chat.formats import ARGUMENTS_MARKER, CALL_ID_MARKER, OutputFormat
from outsize.inference.chat.scanner import Pausable, Scanner
from outsize.inference.chat.tools import NAME_CHARACTER

_CALL_KEYS = frozenset({"name", "arguments", "parameters", "type", "id"})


class ToolCallParser:
    """Reads the tool calls of one answer from a scanner, and hands their deltas to `emit`.

    The methods that read a call return whether they found one.
    """

    def __init__(
        self, scanner: Scanner, output_format: OutputFormat, emit: Callable[[Delta], None]
    ) -> None:
        self._scanner = scanner
        self._call_format = output_format.call_format
        self._tools = {tool.name: tool for tool in output_format.tools}
        self._emit = emit
        self.num_calls = 0

    def read_calls(self) -> Pausable[bool]:
        """Read from an opener through its closer. If that holds no call, read nothing."""
        scanner = self._scanner
        start = scanner.position
        if not (yield from scanner.accept(self._call_format.opener)):
            return False
        if not (yield from self._read_body()):
            scanner.position = start
            return False
        yield from scanner.accept(self._call_format.closer)
        return True

    def _read_body(self) -> Pausable[bool]:
        match self._call_format.body:
            case "xml":
                return self._read_xml_call()
            case "named":
                return self._read_named_call()
            case _:
                return self._read_json_calls()

    def _start_call(self, name: str) -> None:
        self._emit(start_call(self.num_calls, name))
        self.num_calls += 1

    def _emit_arguments(self, text: str) -> None:
        self._emit(CallArguments(self.num_calls - 1, text))

    def _read_json_calls(self) -> Pausable[bool]:
        """Read one or more call objects. Brackets and separators around them are optional."""
        scanner = self._scanner
        is_list = yield from scanner.accept("[")
        if not (yield from self._read_json_call()):
            return False
        while True:
            end_of_calls = scanner.position
            if not (yield from scanner.accept(",")):
                yield from scanner.accept(";")
            if not (yield from self._read_json_call()):
                scanner.position = end_of_calls
                break
        if is_list:
            yield from scanner.accept("]")
        return True

    def _read_json_call(self) -> Pausable[bool]:
        """Read `{"name": ..., "arguments": {...}}`, streaming the arguments where possible."""
        scanner = self._scanner
        start = scanner.position
        name = yield from self._read_name_before_arguments()
        if name is None:
            scanner.position = start
            return (yield from self._read_json_call_whole())
        self._start_call(name)
        yield from scanner.read_json_object(self._emit_arguments, self._call_format.closer)
        # Mistral's models add an id of their own, which ours replaces.
        if (yield from scanner.accept(",", '"id"', ":", '"')):
            yield from scanner.read_while(NAME_CHARACTER)
            yield from scanner.accept_exactly('"')
        yield from scanner.accept("}")
        return True

    def _read_name_before_arguments(self) -> Pausable[str | None]:
        """Return the tool's name if it comes first and its arguments next, and stop at those."""
        scanner = self._scanner
        if not (yield from scanner.accept("{", '"name"', ":", '"')):
            return None
        name = yield from scanner.read_while(NAME_CHARACTER)
        if name not in self._tools:
            return None
        for key in ('"arguments"', '"parameters"'):
            if (yield from scanner.advance_to_object('"', ",", key, ":")):
                return name
        return None

    def _read_json_call_whole(self) -> Pausable[bool]:
        """Read a call object of any other shape. It is announced only once it is complete."""
        if not (yield from self._scanner.advance_to_object()):
            return False
        pieces: list[str] = []
        yield from self._scanner.read_json_object(pieces.append, self._call_format.closer)
        call = _parse_object("".join(pieces))

        name = call.get("name")
        if not isinstance(name, str) or name not in self._tools:
            return False
        arguments = call.get("arguments", call.get("parameters", {}))
        if isinstance(arguments, str):  # The model wrote them as JSON text, as OpenAI's API does.
            arguments = _parse_object(arguments) or None
        has_other_keys = not call.keys() <= _CALL_KEYS
        if has_other_keys or not isinstance(arguments, dict):
            return False
        self._start_call(name)
        self._emit_arguments(json.dumps(arguments))
        return True

    def _read_named_call(self) -> Pausable[bool]:
        """Read `name[CALL_ID]id[ARGS]{...}`, in which the id is optional and is dropped."""
        scanner = self._scanner
        yield from scanner.skip_whitespace()
        name = yield from scanner.read_while(NAME_CHARACTER)
        if (yield from scanner.accept(CALL_ID_MARKER)):
            yield from scanner.read_while(NAME_CHARACTER)
        if name not in self._tools:
            return False
        if not (yield from scanner.advance_to_object(ARGUMENTS_MARKER)):
            return False
        self._start_call(name)
        yield from scanner.read_json_object(self._emit_arguments)
        return True

    def _read_xml_call(self) -> Pausable[bool]:
        """Read `<function=name><parameter=key>value</parameter></function>`.

        If the answer is cut short inside the call, the JSON of its arguments is left open too.
        """
        scanner = self._scanner
        name = yield from self._read_xml_tag("<function=")
        if name not in self._tools:
            return False
        schemas = self._tools[name].parameters.get("properties", {})
        self._start_call(name)
        self._emit_arguments("{")
        separator = ""
        while key := (yield from self._read_xml_tag("<parameter=")):
            self._emit_arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            if not (yield from self._read_xml_value(schemas.get(key))):
                return True
            separator = ", "
        is_closed = yield from scanner.accept("</function>")
        if is_closed or (yield from scanner.peek()):
            self._emit_arguments("}")
        return True

    def _read_xml_tag(self, opening: str) -> Pausable[str]:
        """Read a tag such as `<function=name>` and return its name, or else read nothing."""
        scanner = self._scanner
        start = scanner.position
        if (yield from scanner.accept(opening)):
            name = yield from scanner.read_while(r"[^>\n]")
            if name and (yield from scanner.accept_exactly(">")):
                return name
        scanner.position = start
        return ""

    def _read_xml_value(self, schema: Any) -> Pausable[bool]:
        """Read a parameter's value through its closing tag, and return whether it had one.

        Bare text is streamed. Any other value must be complete before its type is known.
        """
        scanner = self._scanner
        is_text = xml_values.is_bare_text(schema)
        held: list[str] = []
        sink = self._emit_escaped if is_text else held.append

        # One newline on each side of the value belongs to the tags.
        yield from scanner.accept_exactly("\n")
        if is_text:
            self._emit_arguments('"')
        is_closed = yield from scanner.read_until("</parameter>", sink, padding="\n", max_padding=1)
        if not is_closed:
            self._emit_arguments("".join(held))
            return False
        if is_text:
            self._emit_arguments('"')
        else:
            self._emit_arguments(xml_values.as_json("".join(held), schema))
        return (yield from scanner.accept("</parameter>"))

    def _emit_escaped(self, text: str) -> None:
        """Emit `text` as a piece of the inside of a JSON string."""
        quoted = json.dumps(text, ensure_ascii=False)
        self._emit_arguments(quoted[1:-1])


def _parse_object(text: str) -> dict[str, Any]:
    """Return the JSON object that `text` spells, or an empty one if it spells anything else."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
