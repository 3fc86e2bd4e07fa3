"""Parses the arguments of a tool call that is not written in JSON, and streams them as JSON.

If the answer is cut short inside an argument, the JSON is left open too.
"""

import json
from collections.abc import Mapping
from typing import Any

from outsize.inference.chat import xml_values
from outsize.inference.chat.formats import KeywordArguments, TaggedArguments
from outsize.inference.chat.patterns import NAME, accept_pattern, words_of
from outsize.inference.chat.scanner import Pausable, Scanner, Sink

_BARE_KEY_CHARACTER = r"[\w.$@-]"
_BRACKETS = {"[": "]", "{": "}"}


class TaggedArgumentParser:
    """Reads arguments such as `<parameter=city>Oslo</parameter>`."""

    def __init__(self, scanner: Scanner, syntax: TaggedArguments) -> None:
        self._scanner = scanner
        self._syntax = syntax
        self._is_stated_text = False

    def read_key(self) -> Pausable[str]:
        """Read up to the next value and return its parameter's name, or else read nothing."""
        scanner = self._scanner
        syntax = self._syntax
        start = scanner.position
        before_key, _, to_text = syntax.text_opener.partition(NAME)
        to_value = syntax.value_opener.partition(NAME)[2]
        if (yield from accept_pattern(scanner, before_key)) is not None:
            key = yield from scanner.read_while(r'[^<>"\n]')
            for after_key in (to_text, to_value):
                is_key = key and not key.startswith("/")
                if is_key and (yield from accept_pattern(scanner, after_key)) is not None:
                    self._is_stated_text = after_key != to_value
                    # Only the whitespace that the template writes belongs to the tag.
                    yield from scanner.accept_exactly(after_key[len(after_key.rstrip()) :])
                    return key
        scanner.position = start
        return ""

    def read_value(self, key: str, schema: Any, sink: Sink) -> Pausable[bool]:
        """Read a value through its closing tag, and return whether it had one.

        Text is streamed. Any other value must be complete before its type is known.
        """
        scanner = self._scanner
        closer = self._syntax.closer.replace(NAME, key)
        marker = closer.lstrip()
        padding = closer.removesuffix(marker)
        is_text = self._is_stated_text or xml_values.is_bare_text(schema)
        if self._syntax.has_cdata and (yield from scanner.accept_exactly(xml_values.CDATA_OPENER)):
            is_text, marker = True, xml_values.CDATA_CLOSER + marker

        held: list[str] = []
        if is_text:
            sink('"')
        is_closed = yield from scanner.read_until(
            marker,
            (lambda text: sink(_escaped(text))) if is_text else held.append,
            padding=padding,
            max_padding=len(padding),
        )
        if not is_closed:
            sink("".join(held))
            return False
        sink('"' if is_text else self._as_json("".join(held), schema))
        return (yield from scanner.accept(marker))

    def _as_json(self, text: str, schema: Any) -> str:
        if prefix := self._syntax.nesting_prefix:
            return json.dumps(xml_values.nested_value(text, prefix, schema), ensure_ascii=False)
        return xml_values.as_json(text, schema)


class KeywordArgumentParser:
    """Reads arguments such as `city='Oslo', days=2`. `tail` is the pattern that follows them."""

    def __init__(self, scanner: Scanner, syntax: KeywordArguments, tail: str) -> None:
        self._scanner = scanner
        self._syntax = syntax
        self._closing_bracket = "".join(words_of(tail)[:1])
        self._quotes = list(dict.fromkeys([syntax.quote, '"', "'"]))

    def read_key(self) -> Pausable[str]:
        """Read up to the next value and return its parameter's name, or else read nothing."""
        scanner = self._scanner
        start = scanner.position
        yield from scanner.accept(self._syntax.separator.strip())
        yield from scanner.skip_whitespace()
        key = yield from scanner.read_while(_BARE_KEY_CHARACTER)
        if key and (yield from scanner.accept(self._syntax.assignment.strip())):
            return key
        scanner.position = start
        return ""

    def read_value(self, key: str, schema: Any, sink: Sink) -> Pausable[bool]:
        """Read a value, and return whether it was complete."""
        quote = yield from self._accept_quote()
        if quote and not self._syntax.has_escapes:
            return (yield from self._read_raw_text(quote, sink))
        value = yield from (self._read_text(quote) if quote else self._read_literal())
        if not (yield from self._scanner.peek()):
            return False
        sink(json.dumps(value, ensure_ascii=False))
        return True

    def _accept_quote(self) -> Pausable[str]:
        for quote in self._quotes:
            if (yield from self._scanner.accept(quote)):
                return quote
        return ""

    def _read_raw_text(self, quote: str, sink: Sink) -> Pausable[bool]:
        """Stream a string with no escapes. It ends at a quote that the call's syntax follows."""
        scanner = self._scanner
        sink('"')
        while (yield from scanner.read_until(quote, lambda text: sink(_escaped(text)), padding="")):
            scanner.position += len(quote)
            if len(quote) > 1 or (yield from self._argument_has_ended()):
                sink('"')
                return True
            sink(_escaped(quote))
        return False

    def _argument_has_ended(self) -> Pausable[bool]:
        """Look ahead for another argument, another call, or the end of the list of calls."""
        scanner = self._scanner
        start = scanner.position
        if (yield from scanner.accept(self._closing_bracket, "]")):
            yield from scanner.skip_whitespace()
            has_ended = (yield from scanner.peek()) in ("", "<")
        elif (yield from scanner.accept(self._closing_bracket, ",")):
            yield from scanner.skip_whitespace()
            yield from scanner.read_while(_BARE_KEY_CHARACTER)
            has_ended = yield from scanner.accept_exactly("(")
        else:
            has_separator = yield from scanner.comes_next(self._syntax.separator.strip())
            has_ended = has_separator and bool((yield from self.read_key()))
        scanner.position = start
        return has_ended

    def _read_text(self, quote: str) -> Pausable[str]:
        """Read the rest of a string. Only one in Python's or JSON's own quotes has escapes."""
        scanner = self._scanner
        start = scanner.position
        while (character := (yield from scanner.peek())) and not (
            yield from scanner.comes_next(quote)
        ):
            scanner.position += 1
            if character == "\\" and len(quote) == 1 and (yield from scanner.peek()):
                scanner.position += 1
        text = scanner.text[start : scanner.position]
        yield from scanner.accept_exactly(quote)
        return text if len(quote) > 1 else str(xml_values.as_value(quote + text + quote))

    def _read_literal(self, depth: int = 0) -> Pausable[Any]:
        """Read a value as JSON or Python writes it, in which keys need no quotes."""
        scanner = self._scanner
        if quote := (yield from self._accept_quote()):
            return (yield from self._read_text(quote))
        for opener, closer in _BRACKETS.items():
            if depth < xml_values.MAX_DEPTH and (yield from scanner.accept(opener)):
                return (yield from self._read_items(closer, depth + 1))
        word = yield from scanner.read_while(r"[^,:)\]}]")
        return xml_values.as_value(word.strip())

    def _read_items(self, closer: str, depth: int) -> Pausable[list[Any] | Mapping[str, Any]]:
        scanner = self._scanner
        items: list[Any] = []
        fields: dict[str, Any] = {}
        while not (yield from scanner.accept(closer)):
            item = yield from self._read_literal(depth)
            if (yield from scanner.accept(":")):
                key = item if isinstance(item, str) else json.dumps(item)
                fields[key] = yield from self._read_literal(depth)
            else:
                items.append(item)
            if not (yield from scanner.accept(",")):
                yield from scanner.accept(closer)
                break
        return items if closer == "]" else fields


def _escaped(text: str) -> str:
    """Return `text` as a piece of the inside of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]
