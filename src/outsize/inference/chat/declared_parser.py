"""Parses answers with transformers, for a model whose tokenizer has a `response_template`."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

from transformers.utils.chat_parsing.response_parser import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from outsize.inference.chat.deltas import CallArguments, Content, Delta, Reasoning, start_call
from outsize.inference.chat.tools import Tool

_CALLS_FIELD = "tool_calls"
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class DeclaredFormat:
    """A model's own description of its answers."""

    def __init__(self, declaration: dict[str, Any]) -> None:
        self._template = load_response_template(declaration)
        fields = json.dumps(declaration["fields"], ensure_ascii=False)
        self.patterns = [fields.replace("\\", "")]
        """Text that spells every marker which the parser looks for."""

    @classmethod
    def of(cls, backend: Any) -> Self | None:
        """Return the format that a transformers tokenizer declares, if it has a usable one."""
        declaration = getattr(backend, "response_template", None)
        try:
            return cls(declaration) if declaration else None
        except (ValueError, TypeError, KeyError):
            return None  # The chat template shows the format too.

    def parser_factory(self, prompt: str, tools: Sequence[Tool]) -> Callable[[], "DeclaredParser"]:
        """Return a function that makes a parser for one answer to `prompt`."""
        anchors = list(self._template.start_anchor_re.finditer(prompt))
        last_turn = prompt[anchors[-1].start() :] if anchors else ""
        return partial(DeclaredParser, self._template, last_turn, tools)


class DeclaredParser:
    """Turns the events of transformers' parser into deltas. A call is sent once it is complete.

    If a part of the answer is not what the model declares, it and all that follows are content.
    """

    def __init__(self, template: Any, last_turn: str, tools: Sequence[Tool]) -> None:
        definitions: list[Any] = [tool.definition for tool in tools]
        self._parser = ResponseParser(template, prefix=last_turn, tools=definitions)
        self._tool_names = {tool.name for tool in tools}
        self._num_calls = 0
        self._has_failed = False
        self._call_text = ""
        self._held_whitespace: str | None = None
        """It is None until the current region has had text, since its padding is dropped."""

    def feed(self, text: str) -> list[Delta]:
        """Take the next piece of the answer, and return the deltas that are certain with it."""
        # An error loses the events of its piece, so the pieces are single characters.
        deltas: list[Delta] = []
        for index, character in enumerate(text):
            if self._has_failed:
                return [*deltas, Content(text[index:])]
            deltas += self._parse(partial(self._parser.feed, character))
        return deltas

    def finish(self) -> list[Delta]:
        """Mark the end of the answer, and return the deltas of the text that was held back."""
        return [] if self._has_failed else self._parse(lambda: self._parser.finalize()[1])

    def _parse(self, get_events: Callable[[], list[dict[str, Any]]]) -> list[Delta]:
        try:
            return [delta for event in get_events() for delta in self._read_event(event)]
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            self._has_failed = True
            return [Content(self._call_text)] if self._call_text else []

    def _read_event(self, event: Mapping[str, Any]) -> list[Delta]:
        is_call = event["field"] == _CALLS_FIELD
        if event["type"] != "region_chunk":
            self._held_whitespace = None
            return self._read_calls(event["value"]) if is_call and "value" in event else []
        if is_call:
            self._call_text += event["text"]
            return []
        text = event["text"]
        text = text.lstrip() if self._held_whitespace is None else self._held_whitespace + text
        if not text:
            return []
        shown = text.rstrip()
        self._held_whitespace = text.removeprefix(shown)
        kind = Reasoning if event["field"] in _REASONING_FIELDS else Content
        return [kind(shown)] if shown else []

    def _read_calls(self, value: Any) -> list[Delta]:
        calls = value if isinstance(value, list) else [value]
        functions = [call.get("function", call) for call in calls]
        deltas: list[Delta] = []
        for function in functions:
            if function["name"] not in self._tool_names:
                deltas.append(Content(json.dumps(function, ensure_ascii=False)))
                continue
            arguments = json.dumps(function.get("arguments") or {}, ensure_ascii=False)
            deltas.append(start_call(self._num_calls, function["name"]))
            deltas.append(CallArguments(self._num_calls, arguments))
            self._num_calls += 1
        self._call_text = ""
        return deltas
