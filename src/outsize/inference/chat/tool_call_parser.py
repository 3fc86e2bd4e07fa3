"""Reads tool calls. Nothing is reported until a known tool's name and the start of its arguments are there."""

import json
from collections.abc import Callable
from typing import Any

from outsize.inference.chat import xml_values
from outsize.inference.chat.deltas import CallArguments, Delta, start_call
from outsize.inference.chat.formats import ARGUMENTS_MARKER, ID_MARKER, OutputFormat
from outsize.inference.chat.scanner import Scanner, Step
from outsize.inference.chat.tools import NAME_CHARACTER


class ToolCallParser:
    def __init__(
        self, scanner: Scanner, layout: OutputFormat, emit: Callable[[Delta], None]
    ) -> None:
        self._scanner, self._format, self._emit = scanner, layout.calls, emit
        self._tools = {tool.name: tool for tool in layout.tools}
        self.num_calls = 0

    def read(self) -> Step[bool]:
        """From an opener to its closer. If that is no call, nothing is read."""
        scanner, start = self._scanner, self._scanner.at
        body = {"xml": self._xml, "named": self._named}.get(self._format.body, self._objects)
        if not ((yield from scanner.accept(self._format.opener)) and (yield from body())):
            scanner.at = start
            return False
        yield from scanner.accept(self._format.closer)
        return True

    def _start(self, name: str) -> None:
        self._emit(start_call(self.num_calls, name))
        self.num_calls += 1

    def _write(self, text: str) -> None:
        self._emit(CallArguments(self.num_calls - 1, text))

    def _objects(self) -> Step[bool]:
        scanner = self._scanner
        is_list = yield from scanner.accept("[")
        if not (yield from self._object()):
            return False
        while True:
            end = scanner.at
            _ = (yield from scanner.accept(",")) or (yield from scanner.accept(";"))
            if not (yield from self._object()):
                scanner.at = end
                break
        if is_list:
            yield from scanner.accept("]")
        return True

    def _object(self) -> Step[bool]:
        scanner, start = self._scanner, self._scanner.at
        if (name := (yield from self._head())) is None:
            scanner.at = start
            return (yield from self._whole_object())
        self._start(name)
        yield from scanner.json_object(self._write, self._format.closer)
        if (yield from scanner.accept(",", '"id"', ":", '"')):  # Mistral's own, which ours replaces
            yield from scanner.run_of(NAME_CHARACTER)
            yield from scanner.exactly('"')
        yield from scanner.accept("}")
        return True

    def _head(self) -> Step[str | None]:
        """The tool's name, if it comes first and its arguments next, so that they can be streamed."""
        if not (yield from self._scanner.accept("{", '"name"', ":", '"')):
            return None
        name = yield from self._scanner.run_of(NAME_CHARACTER)
        for key in ('"arguments"', '"parameters"'):
            if name in self._tools and (yield from self._scanner.accept('"', ",", key, ":", "{")):
                self._scanner.at -= 1
                return name
        return None

    def _whole_object(self) -> Step[bool]:
        if not (yield from self._scanner.accept("{")):
            return False
        self._scanner.at -= 1
        pieces: list[str] = []
        yield from self._scanner.json_object(pieces.append, self._format.closer)
        call = _parsed("".join(pieces))
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
        arguments = _parsed(arguments) or arguments if isinstance(arguments, str) else arguments
        has_more = call.keys() - {"name", "arguments", "parameters", "type", "id"}
        if (
            not isinstance(name, str)
            or name not in self._tools
            or not isinstance(arguments, dict)
            or has_more
        ):
            return False
        self._start(name)
        self._write(json.dumps(arguments))
        return True

    def _named(self) -> Step[bool]:
        scanner = self._scanner
        yield from scanner.blanks()
        name = yield from scanner.run_of(NAME_CHARACTER)
        if (yield from scanner.accept(ID_MARKER)):
            yield from scanner.run_of(NAME_CHARACTER)
        if name not in self._tools or not (yield from scanner.accept(ARGUMENTS_MARKER, "{")):
            return False
        scanner.at -= 1
        self._start(name)
        yield from scanner.json_object(self._write)
        return True

    def _xml(self) -> Step[bool]:
        name = yield from self._xml_tag("<function=")
        if name not in self._tools:
            return False
        self._start(name)
        self._write("{")
        separator = ""
        while key := (yield from self._xml_tag("<parameter=")):
            self._write(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            if not (
                yield from self._xml_value(
                    self._tools[name].parameters.get("properties", {}).get(key)
                )
            ):
                return True  # cut short, and so its JSON is too
            separator = ", "
        if (yield from self._scanner.accept("</function>")) or (yield from self._scanner.peek()):
            self._write("}")
        return True

    def _xml_tag(self, opening: str) -> Step[str]:
        scanner, start = self._scanner, self._scanner.at
        if (yield from scanner.accept(opening)):
            name = yield from scanner.run_of(r"[^>\n]")
            if name and (yield from scanner.exactly(">")):
                return name
        scanner.at = start
        return ""

    def _xml_value(self, schema: Any) -> Step[bool]:
        scanner, is_text = self._scanner, xml_values.is_bare_text(schema)
        pieces: list[str] = []
        yield from scanner.exactly("\n")
        self._write('"' if is_text else "")
        sink = self._write_escaped if is_text else pieces.append
        if not (yield from scanner.until("</parameter>", sink, padding="\n", max_padding=1)):
            self._write("".join(pieces))
            return False
        self._write('"' if is_text else xml_values.as_json("".join(pieces), schema))
        return (yield from scanner.accept("</parameter>"))

    def _write_escaped(self, text: str) -> None:
        self._write(json.dumps(text, ensure_ascii=False)[1:-1])


def _parsed(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
