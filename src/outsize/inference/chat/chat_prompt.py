"""Turns a chat request into its prompt, and the means to constrain and parse its answers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from outsize.errors import FieldError, InputError, OutsizeError
from outsize.inference.chat.formats import (
    HERMES,
    OutputFormat,
    detect_call_format,
    template_takes_tools,
)
from outsize.inference.chat.grammar import Grammar, GrammarCompiler, max_grammar_bytes
from outsize.inference.chat.grammar_builder import GrammarBuilder, needs_grammar
from outsize.inference.chat.messages import read_messages
from outsize.inference.chat.output_parser import OutputParser
from outsize.inference.chat.settings import ChatSettings
from outsize.inference.chat.tool_prompt import inline_tools
from outsize.inference.chat.tools import callable_tools
from outsize.inference.tokenizer.tokenizer import PromptTooLong, Tokenizer

_WARM_UP_CONTEXT_TOKENS = 4096


@dataclass(frozen=True, kw_only=True)
class ChatPrompt:
    """A rendered chat request. All the answers to the request share it."""

    token_ids: list[int]
    decode: Callable[[Sequence[int]], str]
    """Decodes an answer. It keeps the special tokens that the parser needs, and drops the rest."""
    output_format: OutputFormat
    grammar_bytes: int = 0
    """The most RAM that one answer's grammar takes, or 0 if the answers are unconstrained."""
    compile_grammar: Callable[[], Grammar] | None = None

    def reader(self) -> OutputParser:
        """Return a new parser for one answer."""
        return OutputParser(self.output_format)

    def grammar(self) -> Grammar | None:
        """Return a new grammar for one answer, or None if the answers are unconstrained.

        It is compiled on each call, so that a request holds none while it waits.
        """
        return self.compile_grammar() if self.compile_grammar else None


class ChatRenderer:
    """Renders the chat requests of one model. One thread at a time may use it.

    Everything large is built by the constructor, so construct it before the process's memory is
    measured.
    """

    def __init__(
        self, tokenizer: Tokenizer, vocabulary_size: int, eos_ids: Collection[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._template = tokenizer.template
        # Without a chat template no request needs a grammar, so no vocabulary is built.
        backend = tokenizer.backend if self._template.exists else None
        self._compiler = GrammarCompiler(backend, vocabulary_size, eos_ids)

        source = self._template.source(with_tools=True)
        self._template_takes_tools = template_takes_tools(source)
        self._call_format = detect_call_format(source)
        self._reasoning_tags = self._template.reasoning_tags()
        self._special_tokens = _special_tokens(tokenizer)
        self._warm_up()

    def turn(
        self, messages: Sequence[Mapping[str, Any]], settings: ChatSettings, max_num_tokens: int
    ) -> ChatPrompt:
        """Check a request, and render the prompt for the assistant's next turn.

        Raise `PromptTooLong` if the prompt has more than `max_num_tokens`, and `FieldError` for
        anything else that is wrong with the request.
        """
        tools = tuple(callable_tools(settings))
        if tools and self._call_format is None:
            raise FieldError(
                "tools",
                f"{self._template.model_name} writes calls in a format that outsize cannot read.",
            )
        try:
            # The prompt lists every tool, even if only one of them may be called.
            text = self._render_text(messages, settings, settings.tools if tools else ())
            token_ids = self._tokenizer.encode_rendered(text, max_num_tokens)
        except (FieldError, PromptTooLong):
            raise
        except InputError as error:
            raise FieldError("messages", str(error)) from None

        tags = self._reasoning_tags
        output_format = OutputFormat(
            reasoning_tags=tags,
            starts_in_reasoning=tags is not None and tags.left_open_by(text),
            call_format=self._call_format or HERMES,
            tools=tools,
            is_json=settings.schema is not None,
        )
        prompt = ChatPrompt(
            token_ids=token_ids, decode=self._decoder(output_format), output_format=output_format
        )
        if not needs_grammar(output_format, settings):
            return prompt

        if tags is not None and tags.just_closed_by(text):
            settings = replace(settings, think=False)
        rules = self._grammar_rules(output_format, settings)
        return replace(
            prompt,
            grammar_bytes=max_grammar_bytes(rules, max_num_tokens - len(token_ids)),
            compile_grammar=partial(self._compiler.compile, rules),
        )

    def _warm_up(self) -> None:
        """Render one request with a schema, to load the code that templates and grammars need."""
        messages = [{"role": "user", "content": "Hello"}]
        with suppress(OutsizeError):
            self.turn(messages, ChatSettings(schema={"type": "object"}), _WARM_UP_CONTEXT_TOKENS)

    def _render_text(
        self,
        given_messages: Sequence[Mapping[str, Any]],
        settings: ChatSettings,
        given_tools: Sequence[Mapping[str, Any]],
    ) -> str:
        self._template.require()
        options = settings.template_options
        if reserved := options.keys() & self._template.reserved_options():
            raise FieldError("chat_template_kwargs", f"{min(reserved)} cannot be set.")

        short_ids = self._call_format is not None and self._call_format.short_ids
        messages = read_messages(given_messages, short_ids=short_ids)
        tools = [_tool_for_template(tool) for tool in given_tools]
        if not self._template_takes_tools:
            messages = inline_tools(messages, tools)
            tools = []
        return self._template.render(
            messages, tools=tools or None, think=settings.think, options=options
        )

    def _grammar_rules(self, output_format: OutputFormat, settings: ChatSettings) -> str:
        """Return the rules for a request, or raise an error that names the schema at fault."""
        field = "tools" if output_format.tools else "response_format"
        if reason := self._compiler.unavailable_reason:
            model_name = self._template.model_name
            raise FieldError(
                field, f"cannot be enforced with the tokenizer of {model_name}: {reason}."
            )
        try:
            return self._build_and_check(output_format, settings, field)
        except FieldError:
            self._check_each_schema(output_format, settings)
            raise

    def _check_each_schema(self, output_format: OutputFormat, settings: ChatSettings) -> None:
        """Compile the request's schemas one at a time, so that an error can name its own field."""
        if output_format.tools and settings.schema is not None and not settings.must_call:
            self._build_and_check(replace(output_format, tools=()), settings, "response_format")
        without_schema = replace(settings, schema=None)
        for tool in output_format.tools:
            with_one_tool = replace(output_format, tools=(tool,))
            self._build_and_check(with_one_tool, without_schema, tool.parameters_field)

    def _build_and_check(
        self, output_format: OutputFormat, settings: ChatSettings, field: str
    ) -> str:
        """Write the rules and return them if they compile. If they do not, blame `field`."""
        try:
            rules = GrammarBuilder(output_format, settings, self._compiler.special_ids).build()
            self._compiler.compile(rules)
        except FieldError:
            raise
        except (ValueError, RecursionError) as error:
            raise FieldError(field, f"cannot be enforced: {str(error).rstrip('.')}.") from None
        return rules

    def _decoder(self, output_format: OutputFormat) -> Callable[[Sequence[int]], str]:
        """Return a function that decodes tokens, and drops the special ones that are no markers."""
        markers = output_format.markers
        dropped = {token for token, text in self._special_tokens.items() if text not in markers}
        if len(dropped) == len(self._special_tokens):
            return self._tokenizer.decode
        backend = self._tokenizer.backend

        def decode(token_ids: Sequence[int]) -> str:
            kept = [token for token in token_ids if token not in dropped]
            return str(
                backend.decode(kept, skip_special_tokens=False, clean_up_tokenization_spaces=False)
            )

        return decode


def _special_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    """Return the text of each special token, by its id."""
    if not tokenizer.exists:
        return {}
    added_tokens = tokenizer.backend.added_tokens_decoder
    return {token: added.content for token, added in added_tokens.items() if added.special}


def _tool_for_template(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Return a tool's definition without null fields, and with a description.

    Templates would print a null as `None`, and some fail without a description.
    """
    function = {key: value for key, value in tool["function"].items() if value is not None}
    function.setdefault("description", "")
    return {**tool, "function": function}
