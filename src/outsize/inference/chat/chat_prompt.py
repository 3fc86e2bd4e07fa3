"""Turns a chat request into its prompt, and the means to constrain and parse its answers."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from outsize.errors import FieldError, InputError, OutsizeError
from outsize.inference.chat.formats import HERMES, OutputFormat
from outsize.inference.chat.grammar import (
    COMPILE_BYTES,
    VOCABULARY_BYTES_PER_TOKEN,
    Grammar,
    GrammarCompiler,
    max_grammar_bytes,
)
from outsize.inference.chat.grammar_builder import GrammarBuilder, needs_grammar
from outsize.inference.chat.messages import BROKEN_ARGUMENTS_KEY, Message, read_messages
from outsize.inference.chat.output_parser import OutputParser
from outsize.inference.chat.settings import ChatSettings
from outsize.inference.chat.template_adapter import TemplateAdapter
from outsize.inference.chat.tools import callable_tools, read_tools
from outsize.inference.tokenizer.conversation import UNLEARNED_KEY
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

    The vocabulary for grammars is large, and is built by the first request that needs it. So before
    the process's memory is measured, render such a request or call `warm_up`.
    """

    def __init__(
        self, tokenizer: Tokenizer, vocabulary_size: int, eos_ids: Collection[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._vocabulary_size = vocabulary_size
        self._eos_ids = eos_ids
        self._template = tokenizer.template
        self._adapter = TemplateAdapter(self._template)
        self._call_format = self._adapter.call_format
        self._reasoning_tags = self._template.reasoning_tags()
        self._special_tokens = _special_tokens(tokenizer)

    def warm_up(self) -> None:
        """Render one request with a schema, to load all that templates and grammars need."""
        messages = [{"role": "user", "content": "Hello"}]
        with suppress(OutsizeError):
            self.turn(messages, ChatSettings(schema={"type": "object"}), _WARM_UP_CONTEXT_TOKENS)

    def compiler_bytes(self, settings: ChatSettings) -> int:
        """Return the most RAM that compiling a request's grammar adds, or 0 if it needs none."""
        if not needs_grammar(self._output_format(settings), settings):
            return 0
        if "_compiler" in vars(self):
            return COMPILE_BYTES
        return COMPILE_BYTES + self._vocabulary_size * VOCABULARY_BYTES_PER_TOKEN

    def turn(
        self, messages: Sequence[Any], settings: ChatSettings, max_num_tokens: int
    ) -> ChatPrompt:
        """Check a request, and render the prompt for the assistant's next turn.

        Raise `PromptTooLong` if the prompt has more than `max_num_tokens`, and `FieldError` for
        anything else that is wrong with the request.
        """
        output_format = self._output_format(settings)
        if output_format.tools and self._call_format is None:
            raise FieldError(
                "tools",
                f"{self._template.model_name} writes calls in a format that outsize cannot read.",
            )
        try:
            text = self._render_text(messages, settings, has_tools=bool(output_format.tools))
            token_ids = self._tokenizer.encode_marked(text, max_num_tokens)
        except (FieldError, PromptTooLong):
            raise
        except InputError as error:
            raise FieldError("messages", str(error)) from None

        if tags := self._reasoning_tags:
            output_format = replace(
                output_format, reasoning_tags=tags, starts_in_reasoning=tags.left_open_by(text)
            )
            if tags.just_closed_by(text):
                settings = replace(settings, think="off")
        return self._make_prompt(token_ids, output_format, settings, max_num_tokens)

    def continuation(
        self, token_ids: list[int], schema: Mapping[str, Any], max_num_tokens: int
    ) -> ChatPrompt:
        """Return the prompt for a plain text, with no template, that goes on as JSON."""
        settings = ChatSettings(schema=schema)
        return self._make_prompt(token_ids, OutputFormat(is_json=True), settings, max_num_tokens)

    def encode_for_training(
        self, messages: Sequence[Any], tools: Sequence[Any] | None = None
    ) -> Iterator[tuple[int, bool]]:
        """Yield each token of a conversation as `turn` writes it, and whether it has a loss.

        The assistant's turns have one, unless their `weight` is 0.
        """
        self._template.require()
        conversation = read_messages(messages)
        for message in conversation:
            _require_whole_arguments(message)
            if message.get("weight") == 0:
                message[UNLEARNED_KEY] = True
        adapted, definitions = self._adapt(conversation, tools or ())
        yield from self._tokenizer.encode_conversation(adapted, definitions or None)

    @cached_property
    def _compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self._tokenizer.backend, self._vocabulary_size, self._eos_ids)

    def _output_format(self, settings: ChatSettings) -> OutputFormat:
        return OutputFormat(
            call_format=self._call_format or HERMES,
            tools=tuple(callable_tools(settings)),
            is_json=settings.schema is not None,
        )

    def _make_prompt(
        self,
        token_ids: list[int],
        output_format: OutputFormat,
        settings: ChatSettings,
        max_num_tokens: int,
    ) -> ChatPrompt:
        prompt = ChatPrompt(
            token_ids=token_ids, decode=self._decoder(output_format), output_format=output_format
        )
        if not needs_grammar(output_format, settings):
            return prompt
        rules = self._grammar_rules(output_format, settings)
        return replace(
            prompt,
            grammar_bytes=max_grammar_bytes(rules, max_num_tokens - len(token_ids)),
            compile_grammar=partial(self._compiler.compile, rules),
        )

    def _render_text(self, given: Sequence[Any], settings: ChatSettings, *, has_tools: bool) -> str:
        self._template.require()
        if reserved := settings.template_options.keys() & self._template.reserved_options():
            raise FieldError("template_options", f"{min(reserved)} cannot be set.")
        options = self._tokenizer.control_tokens.mark(dict(settings.template_options))
        if settings.think not in (None, "off"):
            options = {"enable_thinking": True, "thinking": True} | options
            if settings.think != "on":
                options.setdefault("reasoning_effort", settings.think)

        messages = read_messages(given) if self._adapter.takes_text else list(given)
        if settings.system:
            messages.insert(0, {"role": "system", "content": settings.system})
        # The prompt lists every tool, even if only one of them may be called.
        messages, tools = self._adapt(messages, settings.tools if has_tools else ())
        return self._template.render(
            messages, tools=tools or None, think=settings.may_think, options=options
        )

    def _adapt(
        self, messages: Sequence[Message], tools: Sequence[Any]
    ) -> tuple[list[Message], Sequence[Mapping[str, Any]]]:
        """Return messages and tools for the template, with the control tokens in them as text."""
        control_tokens = self._tokenizer.control_tokens
        definitions = control_tokens.mark([tool.definition for tool in read_tools(tools)])
        if not self._adapter.takes_text:
            return control_tokens.mark(messages), definitions
        # Some clients, and much training data, keep an answer's reasoning in its content.
        own_markers = {"assistant": self._reasoning_tags or ()}
        marked = [
            control_tokens.mark(message, except_for=own_markers.get(message["role"], ()))
            for message in messages
        ]
        return self._adapter.adapt(marked, definitions)

    def _grammar_rules(self, output_format: OutputFormat, settings: ChatSettings) -> str:
        """Return the rules for a request, or raise an error that names the schema at fault."""
        field = "tools" if output_format.tools else "schema"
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
            self._build_and_check(replace(output_format, tools=()), settings, "schema")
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


def _require_whole_arguments(message: Message) -> None:
    for call in message.get("tool_calls", ()):
        if BROKEN_ARGUMENTS_KEY in call["function"]["arguments"]:
            raise InputError("The arguments of one of its tool calls are not a JSON object.")
