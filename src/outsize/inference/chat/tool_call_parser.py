"""Parses tool calls in every format but Harmony, and streams their arguments as JSON.

A delta that was sent cannot be taken back. So a call is announced only once the name of a known
tool and the start of its arguments have arrived. Whatever only looks like a call stays content.
"""

import json
from collections.abc import Callable
from typing import Any

from outsize.inference.chat.argument_parser import KeywordArgumentParser, TaggedArgumentParser
from outsize.inference.chat.deltas import CallArguments, Delta, start_call
from outsize.inference.chat.formats import KeywordArguments, OutputFormat, TaggedArguments
from outsize.inference.chat.patterns import accept_any_words, accept_pattern, is_tag, words_of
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
        self._call_format = call_format = output_format.call_format
        self._tools = {tool.name: tool for tool in output_format.tools}
        self._is_json = output_format.is_json
        self._emit = emit
        self._closer = next(filter(is_tag, words_of(call_format.tail)), "")
        self._argument_parser: TaggedArgumentParser | KeywordArgumentParser | None = None
        match call_format.arguments:
            case TaggedArguments() as syntax:
                self._argument_parser = TaggedArgumentParser(scanner, syntax)
            case KeywordArguments() as syntax:
                self._argument_parser = KeywordArgumentParser(scanner, syntax, call_format.tail)
        self.num_calls = 0

    def read_calls(self, *, is_first: bool = False) -> Pausable[bool]:
        """Read calls through their tail, or read nothing if no call comes next.

        `is_first` says that no content has come before, so that a call needs no marker.
        """
        call_format = self._call_format
        heads = call_format.first_heads if is_first else call_format.later_heads
        if self._is_json:  # Content in JSON must not be taken for a call without its marker.
            heads, is_first = [call_format.head], False
        if call_format.json_opener is not None:
            return (yield from self._read_json_section(call_format.json_opener, is_first))
        for head in heads:
            if (yield from self._read_call(head)):
                break
        else:
            return False
        while call_format.between and (yield from self._read_call(call_format.between)):
            pass
        yield from accept_any_words(self._scanner, call_format.tail)
        return True

    def _read_call(self, head: str) -> Pausable[bool]:
        """Read the pattern `head`, which has a tool's name, and then that call's arguments."""
        scanner = self._scanner
        start = scanner.position
        name = yield from accept_pattern(scanner, head, self._tools)
        if not name or not (yield from self._arguments_come_next()):
            scanner.position = start
            return False
        self._start_call(name)
        if self._argument_parser:
            yield from self._read_arguments(self._argument_parser, name)
        else:
            yield from scanner.read_json_object(self._emit_arguments, self._closer)
        return True

    def _arguments_come_next(self) -> Pausable[bool]:
        scanner = self._scanner
        if self._argument_parser is None:
            return (yield from scanner.advance_to_object())
        start = scanner.position
        first_word_of_tail = "".join(words_of(self._call_format.tail)[:1])
        has_key = yield from self._argument_parser.read_key()
        found = bool(has_key) or (yield from scanner.accept(first_word_of_tail))
        scanner.position = start
        return found

    def _read_arguments(
        self, parser: TaggedArgumentParser | KeywordArgumentParser, name: str
    ) -> Pausable[None]:
        schemas = self._tools[name].parameters.get("properties", {})
        self._emit_arguments("{")
        separator = ""
        while key := (yield from parser.read_key()):
            self._emit_arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            if not (yield from parser.read_value(key, schemas.get(key), self._emit_arguments)):
                return
            separator = ", "
        is_cut_short = yield from self._scanner.only_whitespace_is_left()
        if not is_cut_short or not self._call_format.tail:
            self._emit_arguments("}")

    def _read_json_section(self, opener: str, is_first: bool) -> Pausable[bool]:
        """Read calls that are whole JSON objects, whose keys and brackets models often vary."""
        scanner = self._scanner
        start = scanner.position
        has_opener = (yield from accept_pattern(scanner, opener)) is not None
        if (has_opener or is_first) and (yield from self._read_json_calls()):
            after_objects = self._call_format.tail.rpartition("}")[2]
            yield from accept_any_words(scanner, after_objects)
            return True
        scanner.position = start
        return False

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
        yield from scanner.read_json_object(self._emit_arguments, self._closer)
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
        yield from self._scanner.read_json_object(pieces.append, self._closer)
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


def _parse_object(text: str) -> dict[str, Any]:
    """Return the JSON object that `text` spells, or an empty one if it spells anything else."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
