"""Turns a chat request into its prompt, and the means to constrain and parse its answers."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from outsize.errors import FieldError, InputError, OutsizeError
from outsize.inference.chat.declared_parser import DeclaredFormat, DeclaredParser
from outsize.inference.chat.deltas import AnswerParser
from outsize.inference.chat.format_learner import FormatLearner
from outsize.inference.chat.formats import HERMES, OutputFormat
from outsize.inference.chat.grammar import (
    COMPILE_BYTES,
    VOCABULARY_BYTES_PER_TOKEN,
    Grammar,
    GrammarCompiler,
    max_grammar_bytes,
)
from outsize.inference.chat.grammar_builder import GrammarBuilder, enforces_a_schema, needs_grammar
from outsize.inference.chat.messages import BROKEN_ARGUMENTS_KEY, Message, read_messages
from outsize.inference.chat.output_parser import OutputParser
from outsize.inference.chat.settings import ChatSettings
from outsize.inference.chat.template_adapter import TemplateAdapter
from outsize.inference.chat.template_probe import TemplateProbe
from outsize.inference.chat.tools import callable_tools, read_tools
from outsize.inference.tokenizer.chat_template import REASONING_ON
from outsize.inference.tokenizer.conversation import UNLEARNED_KEY
from outsize.inference.tokenizer.tokenizer import PromptTooLong, Tokenizer

_WARM_UP_CONTEXT_TOKENS = 4096
# Templates know different efforts, and some refuse the rest.
_NEAREST_EFFORTS = {"minimal": "low", "medium": "high", "xhigh": "high", "max": "high"}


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
    make_declared_parser: Callable[[], DeclaredParser] | None = None

    def reader(self) -> AnswerParser:
        """Return a new parser for one answer."""
        if self.make_declared_parser:
            return self.make_declared_parser()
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
        self._special_tokens = _special_tokens(tokenizer)
        self._probe = TemplateProbe(self._template)
        self._adapter = TemplateAdapter(self._probe)
        end_tokens = [self._special_tokens[id_] for id_ in eos_ids if id_ in self._special_tokens]
        self._learner = FormatLearner(self._probe, end_tokens, self._template.reasoning_tags())

    def warm_up(self) -> None:
        """Render one request with a schema, to load all that templates and grammars need."""
        messages = [{"role": "user", "content": "Hello"}]
        with suppress(OutsizeError):
            self.turn(messages, ChatSettings(schema={"type": "object"}), _WARM_UP_CONTEXT_TOKENS)

    def compiler_bytes(self, settings: ChatSettings) -> int:
        """Return the most RAM that compiling a request's grammar adds, or 0 if it needs none."""
        output_format = self._output_format(settings)
        is_guided = self._should_guide_calls(output_format)
        if not is_guided and not needs_grammar(output_format, settings):
            return 0
        if "_compiler" in vars(self):
            return COMPILE_BYTES
        return COMPILE_BYTES + self._vocabulary_size * VOCABULARY_BYTES_PER_TOKEN

    def turn(
        self,
        messages: Sequence[Any],
        settings: ChatSettings,
        max_num_tokens: int,
        prefill: str = "",
    ) -> ChatPrompt:
        """Check a request, and render the prompt for the assistant's next turn.

        `prefill` is the start of the answer's content, which the model is to continue. Raise
        `PromptTooLong` if the prompt has more than `max_num_tokens`, and `FieldError` for anything
        else that is wrong with the request.
        """
        output_format = self._output_format(settings)
        text, token_ids = self._render(messages, settings, max_num_tokens, prefill)
        if prefill:
            output_format = replace(output_format, reasoning_tags=None)
        if tags := output_format.reasoning_tags:
            output_format = replace(output_format, starts_in_reasoning=tags.left_open_by(text))
            if tags.just_closed_by(text):
                settings = replace(settings, think="off")
        prompt = self._make_prompt(token_ids, output_format, settings, max_num_tokens)

        declared = self._declared_format
        is_prompted_format = output_format.tools and not self._writes_calls
        if declared is None or is_prompted_format or output_format.is_json or prefill:
            return prompt
        return replace(
            prompt,
            decode=self._decoder(declared.patterns),
            make_declared_parser=declared.parser_factory(text, output_format.tools),
        )

    def count_tokens(
        self,
        messages: Sequence[Any],
        settings: ChatSettings,
        max_num_tokens: int,
        prefill: str = "",
    ) -> int:
        """Return the length of the prompt that `turn` would render."""
        _, token_ids = self._render(messages, settings, max_num_tokens, prefill)
        return len(token_ids)

    def continuation(
        self, token_ids: list[int], schema: Mapping[str, Any], max_num_tokens: int
    ) -> ChatPrompt:
        """Return the prompt for a plain text, with no template, that goes on as JSON."""
        settings = ChatSettings(schema=schema)
        return self._make_prompt(token_ids, OutputFormat(is_json=True), settings, max_num_tokens)

    def encode_for_training(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        *,
        options: Mapping[str, Any] | None = None,
        masks_as_trl: bool = False,
    ) -> Iterator[tuple[int, bool]]:
        """Yield each token of a conversation as `turn` writes it, and whether it has a loss.

        The assistant's turns have one, unless their `weight` is 0. The keywords are those of
        `ConversationEncoder.encode`.
        """
        self._template.require()
        conversation = read_messages(messages)
        for message in conversation:
            _require_whole_arguments(message)
            if message.get("weight") == 0:
                message[UNLEARNED_KEY] = True
        adapted, definitions = self._adapt(conversation, tools or ())
        if reserved := (options or {}).keys() & self._template.reserved_options():
            raise FieldError("chat_template_kwargs", f"{min(reserved)} cannot be set.")
        yield from self._tokenizer.encode_conversation(
            adapted, definitions or None, options=options, masks_as_trl=masks_as_trl
        )

    @cached_property
    def _compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self._tokenizer.backend, self._vocabulary_size, self._eos_ids)

    @cached_property
    def _declared_format(self) -> DeclaredFormat | None:
        return DeclaredFormat.of(self._tokenizer.backend) if self._template.exists else None

    @cached_property
    def _writes_calls(self) -> bool:
        """Whether the template writes tool calls, in a format that can be read back."""
        if self._learner.text_format.is_harmony or self._declared_format:
            return self._probe.shows_calls
        return self._learner.call_format is not None

    def _output_format(self, settings: ChatSettings) -> OutputFormat:
        tools = tuple(callable_tools(settings))
        text_format = self._learner.text_format
        output_format = replace(text_format, tools=tools, is_json=settings.schema is not None)
        if not tools or text_format.is_harmony:
            return output_format
        if call_format := self._learner.call_format:
            return replace(output_format, call_format=call_format)
        if self._writes_calls and needs_grammar(output_format, settings):
            raise FieldError(
                "tools", f"the calls of {self._template.model_name} cannot be held to a grammar."
            )
        return output_format

    def _make_prompt(
        self,
        token_ids: list[int],
        output_format: OutputFormat,
        settings: ChatSettings,
        max_num_tokens: int,
    ) -> ChatPrompt:
        prompt = ChatPrompt(
            token_ids=token_ids,
            decode=self._decoder(output_format.patterns),
            output_format=output_format,
        )
        is_required = needs_grammar(output_format, settings)
        if self._should_guide_calls(output_format):
            # If a second call were all that could follow one, such a model would often repeat it.
            settings = replace(settings, parallel_tool_calls=False)
        elif not is_required:
            return prompt
        try:
            rules = self._grammar_rules(output_format, settings)
        except FieldError:
            if is_required:
                raise
            return prompt  # The request did not ask for a grammar, and can do without one.
        has_schema = enforces_a_schema(output_format, settings)
        max_new_tokens = max_num_tokens - len(token_ids)
        return replace(
            prompt,
            grammar_bytes=max_grammar_bytes(rules, max_new_tokens, has_schema=has_schema),
            compile_grammar=partial(self._compiler.compile, rules),
        )

    def _should_guide_calls(self, output_format: OutputFormat) -> bool:
        """Return whether the model is asked for calls in a format that it was not trained on."""
        return bool(output_format.tools) and not self._writes_calls

    def _render(
        self, messages: Sequence[Any], settings: ChatSettings, max_num_tokens: int, prefill: str
    ) -> tuple[str, list[int]]:
        """Return the text of a prompt, and its tokens."""
        try:
            if prefill:
                text = self._render_text(messages, replace(settings, think="off"))
                text += self._learner.text_format.content_opener
                text += self._tokenizer.control_tokens.mark(prefill)
            else:
                text = self._render_text(messages, settings)
            return text, self._tokenizer.encode_marked(text, max_num_tokens)
        except (FieldError, PromptTooLong):
            raise
        except InputError as error:
            raise FieldError("messages", str(error)) from None

    def _render_text(self, given: Sequence[Any], settings: ChatSettings) -> str:
        self._template.require()
        if reserved := settings.template_options.keys() & self._template.reserved_options():
            raise FieldError("template_options", f"{min(reserved)} cannot be set.")
        options = self._thinking_options(settings.think) | dict(settings.template_options)
        render = partial(
            self._template.render,
            think=settings.may_think,
            options=self._tokenizer.control_tokens.mark(options),
        )
        messages = read_messages(given) if self._adapter.takes_text else list(given)
        if settings.system:
            messages.insert(0, {"role": "system", "content": settings.system})
        # The prompt lists every tool, even if only one of them may be called.
        tools = settings.tools if callable_tools(settings) else ()
        adapted, definitions = self._adapt(messages, tools)
        try:
            text = render(adapted, tools=definitions or None)
        except InputError:
            if not definitions:
                raise
            # Templates that describe schemas in their own words fail on many a valid one.
            text = render(self._adapt(messages, tools, describes_tools=True)[0])

        tags = self._learner.text_format.reasoning_tags
        if tags and tags.left_open_by(text) and not settings.may_think:
            return text + tags.closer
        return text

    def _thinking_options(self, think: str | None) -> dict[str, Any]:
        """Return the variables that turn reasoning on, with an effort that the template knows."""
        if think in (None, "off"):
            return {}
        effort = think
        if think == "on":
            tags = self._learner.text_format.reasoning_tags
            if not tags or not tags.just_closed_by(self._probe.render_prompt() or ""):
                return dict(REASONING_ON)
            effort = "high"  # The switches leave its reasoning off, so it may go by the effort.
        elif (
            think in _NEAREST_EFFORTS and self._probe.render_prompt(reasoning_effort=think) is None
        ):
            effort = _NEAREST_EFFORTS[think]
        return {**REASONING_ON, "reasoning_effort": effort}

    def _adapt(
        self, messages: Sequence[Message], tools: Sequence[Any], *, describes_tools: bool = False
    ) -> tuple[list[Message], Sequence[Mapping[str, Any]]]:
        """Return messages and tools for the template, with the control tokens in them as text.

        The tools are described in the system message if the template cannot list them, or if
        `describes_tools` asks for that.
        """
        control_tokens = self._tokenizer.control_tokens
        definitions = control_tokens.mark([tool.definition for tool in read_tools(tools)])
        if not self._adapter.takes_text:
            return control_tokens.mark(messages), definitions
        # Some clients, and much training data, keep an answer's reasoning in its content.
        own_markers = {"assistant": self._learner.text_format.reasoning_tags or ()}
        marked = [
            control_tokens.mark(message, except_for=own_markers.get(message["role"], ()))
            for message in messages
        ]
        if definitions and (
            describes_tools or not (self._probe.shows_tools and self._writes_calls)
        ):
            call_format = self._learner.call_format or HERMES
            marked = self._adapter.describe_tools(marked, definitions, call_format)
            definitions = []
        return self._adapter.adapt(marked, writes_calls=self._writes_calls), definitions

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

    def _decoder(self, patterns: Sequence[str]) -> Callable[[Sequence[int]], str]:
        """Return a function that decodes tokens, and drops the special ones in no pattern."""
        markers = " ".join(patterns)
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
