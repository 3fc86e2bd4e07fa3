"""One request's prompt, and how its answers are constrained and read."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from outsize.errors import FieldError, InputError, OutsizeError
from outsize.inference.chat.formats import HERMES, OutputFormat, call_format, takes_tools
from outsize.inference.chat.grammar import Grammar, GrammarCompiler, grammar_bytes
from outsize.inference.chat.grammar_builder import GrammarBuilder, needs_rules
from outsize.inference.chat.messages import read_messages
from outsize.inference.chat.output_parser import OutputParser
from outsize.inference.chat.settings import ChatSettings
from outsize.inference.chat.tool_prompt import describe_tools
from outsize.inference.chat.tools import offered_tools
from outsize.inference.tokenizer.tokenizer import PromptTooLong, Tokenizer


@dataclass(frozen=True)
class ChatPrompt:
    token_ids: list[int]
    decode: Callable[[Sequence[int]], str]
    """Keeps the special tokens that the reader needs, and drops the others."""
    grammar_bytes: int
    """The most that one grammar takes."""
    _layout: OutputFormat
    _compile: Callable[[], Grammar] | None

    def reader(self) -> OutputParser:
        return OutputParser(self._layout)

    def grammar(self) -> Grammar | None:
        """Compiled anew, so that a request holds none while it waits."""
        return self._compile() if self._compile else None


class ChatRenderer:
    """One for each model. All that is large is built here, before the process's memory is measured."""

    def __init__(
        self, tokenizer: Tokenizer, vocabulary_size: int, eos_ids: Collection[int]
    ) -> None:
        self._tokenizer, self._template = tokenizer, tokenizer.template
        self._compiler = GrammarCompiler(
            tokenizer.backend if self._template.exists else None, vocabulary_size, eos_ids
        )
        source = self._template.source(with_tools=True)
        self._takes_tools, self._format = takes_tools(source), call_format(source)
        self._thought = self._template.thought_tags()
        added = tokenizer.backend.added_tokens_decoder if tokenizer.exists else {}
        self._special: dict[int, str] = {
            token: each.content for token, each in added.items() if each.special
        }
        with suppress(OutsizeError):
            self.turn(
                [{"role": "user", "content": "Hello"}],
                ChatSettings(schema={"type": "object"}),
                4096,
            )

    def turn(
        self, messages: Sequence[Mapping[str, Any]], settings: ChatSettings, max_num_tokens: int
    ) -> ChatPrompt:
        """For one thread at a time."""
        tools, calls = tuple(offered_tools(settings)), self._format or HERMES
        if tools and not self._format:
            raise FieldError(
                "tools",
                f"{self._template.model_name} writes calls in a format that outsize cannot read.",
            )
        try:
            text = self._render(messages, settings, settings.tools if tools else ())
            token_ids = self._tokenizer.encode_rendered(text, max_num_tokens)
        except (FieldError, PromptTooLong):
            raise
        except InputError as error:
            raise FieldError("messages", str(error)) from None
        is_open = self._thought is not None and self._thought.left_open_by(text)
        is_json = settings.schema is not None
        layout = OutputFormat(
            thought=self._thought,
            starts_in_thought=is_open,
            calls=calls,
            tools=tools,
            is_json=is_json,
        )
        if not needs_rules(layout, settings):
            return ChatPrompt(token_ids, self._decoder(layout), 0, layout, None)
        if self._thought and text.rstrip().endswith(self._thought.closer):
            settings = replace(settings, think=False)
        rules = self._rules(layout, settings)
        num_bytes = grammar_bytes(rules, max_num_tokens - len(token_ids))
        return ChatPrompt(
            token_ids,
            self._decoder(layout),
            num_bytes,
            layout,
            partial(self._compiler.compile, rules),
        )

    def _render(
        self,
        given: Sequence[Mapping[str, Any]],
        settings: ChatSettings,
        tools: Sequence[Mapping[str, Any]],
    ) -> str:
        self._template.require()
        if reserved := sorted(settings.template_options.keys() & self._template.reserved_options()):
            raise FieldError("chat_template_kwargs", f"{reserved[0]} cannot be set.")
        messages = read_messages(given, short_ids=bool(self._format and self._format.short_ids))
        tools = [_for_template(tool) for tool in tools]
        if not self._takes_tools:
            messages, tools = describe_tools(messages, tools), ()
        options = settings.template_options
        return self._template.render(
            messages, tools=tools or None, think=settings.think, options=options
        )

    def _rules(self, layout: OutputFormat, settings: ChatSettings) -> str:
        field = "tools" if layout.tools else "response_format"
        if refusal := self._compiler.refusal:
            raise FieldError(
                field,
                f"cannot be enforced with the tokenizer of {self._template.model_name}: {refusal}.",
            )
        try:
            return self._checked_rules(layout, settings, field)
        except FieldError:  # one at a time, to name the schema that is at fault
            if layout.tools and settings.schema is not None and not settings.must_call:
                self._checked_rules(replace(layout, tools=()), settings, "response_format")
            for tool in layout.tools:
                self._checked_rules(
                    replace(layout, tools=(tool,)), replace(settings, schema=None), tool.field
                )
            raise

    def _checked_rules(self, layout: OutputFormat, settings: ChatSettings, field: str) -> str:
        try:
            rules = GrammarBuilder(layout, settings, self._compiler.special_ids).write()
            self._compiler.compile(rules)
        except FieldError:
            raise
        except (ValueError, RecursionError) as error:
            raise FieldError(field, f"cannot be enforced: {str(error).rstrip('.')}.") from None
        return rules

    def _decoder(self, layout: OutputFormat) -> Callable[[Sequence[int]], str]:
        markers = layout.markers
        dropped = {token for token, text in self._special.items() if text not in markers}
        if len(dropped) == len(self._special):
            return self._tokenizer.decode
        decode = partial(
            self._tokenizer.backend.decode,
            skip_special_tokens=False,
            clean_up_tokenization_spaces=False,
        )
        return lambda token_ids: str(decode([token for token in token_ids if token not in dropped]))


def _for_template(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Templates print a null as None, and some fail without a description."""
    function = {key: value for key, value in tool["function"].items() if value is not None}
    function.setdefault("description", "")
    return {**tool, "function": function}
