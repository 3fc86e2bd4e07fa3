"""Learns the format of a model's answers from the way that its template writes sample ones.

The text around a sample's reasoning, content and arguments is what the model was trained to write
around its own. The examples in the comments are Qwen3.5's.
"""

import json
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from outsize.inference.chat import harmony
from outsize.inference.chat.formats import (
    KeywordArguments,
    OutputFormat,
    TaggedArguments,
    ToolCallFormat,
)
from outsize.inference.chat.patterns import LABEL, NAME, common_start, is_tag, words_of
from outsize.inference.chat.template_probe import (
    ARGUMENTS,
    CALL_IDS,
    CONTENT,
    KEYS,
    REASONING,
    TOOL_NAMES,
    VALUES,
    TemplateProbe,
)
from outsize.inference.chat.xml_values import CDATA_OPENER
from outsize.inference.tokenizer.chat_template import ReasoningTags

_NUMBER = 73915
_NAMES = re.compile("|".join((*TOOL_NAMES, *KEYS)))
_LABELS = re.compile("|".join((*CALL_IDS, r"\b[012]\b")))
_JSON_ARGUMENTS = re.compile(r"\s*".join(map(re.escape, words_of(json.dumps(ARGUMENTS)))))
_PLAIN_ARGUMENTS = re.compile(f"(?s){KEYS[0]}.*?{VALUES[1]}")


class FormatLearner:
    """Learns one template's format.

    `end_tokens` has the text of each token that ends an answer. `usual_tags` are well-known
    reasoning tags that the model mentions, for a template that shows no earlier reasoning.
    """

    def __init__(
        self, probe: TemplateProbe, end_tokens: Collection[str], usual_tags: ReasoningTags | None
    ) -> None:
        self._probe = probe
        self._end_tokens = end_tokens
        self._usual_tags = usual_tags

    @cached_property
    def text_format(self) -> OutputFormat:
        """The format of the reasoning and the content."""
        before, has_content, after = self._answer(content=CONTENT).partition(CONTENT)
        if harmony.CHANNEL in before and harmony.MESSAGE in before:
            return OutputFormat(is_harmony=True)
        opener = before if has_content else ""
        tags = self._learn_reasoning_tags(opener.strip()) or self._usual_tags
        with_call = self._answer(content=CONTENT, calls=[ARGUMENTS])
        before_call = with_call.partition(CONTENT)[0] if opener.strip() else ""
        is_preamble = TOOL_NAMES[0] not in before_call
        closer = self._before_end(after).strip()
        return OutputFormat(
            reasoning_tags=tags,
            content_opener=self._after_prompt(opener, tags),
            preamble_opener=self._after_prompt(before_call, tags) if is_preamble else "",
            content_closer=closer if closer.startswith("<") else "",
        )

    @cached_property
    def call_format(self) -> ToolCallFormat | None:
        """The format of the tool calls, or None if the template shows none that can be read."""
        if not self._probe.shows_calls:
            return None
        one_call = self._answer(calls=[ARGUMENTS])
        arguments: TaggedArguments | KeywordArguments | None = None
        if _JSON_ARGUMENTS.search(one_call):
            written = _JSON_ARGUMENTS
        elif learned := self._learn_arguments(one_call):
            arguments, written = learned
        else:
            return None

        head, tail = written.split(one_call, maxsplit=1)
        head = self._after_prompt(head, self.text_format.reasoning_tags)
        if TOOL_NAMES[0] not in head:
            return None
        two_calls = written.split(self._answer(calls=[ARGUMENTS] * 2))
        has_second = len(two_calls) > 2 and TOOL_NAMES[1] in two_calls[1]
        return ToolCallFormat(
            head=_as_pattern(head.lstrip("\n")),
            head_after_content=_as_pattern((self._head_after_content(written) or head).lstrip()),
            between=_as_pattern(two_calls[1]) if has_second else None,
            tail=_as_pattern(self._before_end(tail).rstrip()),
            arguments=arguments,
        )

    def _answer(self, **parts: Any) -> str:
        """Return a sample answer from where the model would start to write it."""
        return self._probe.render_answer(**parts).removeprefix(self._header)

    @cached_property
    def _header(self) -> str:
        """The text between the user's words and any answer: `<|im_end|><|im_start|>assistant`."""
        probe = self._probe
        samples = (
            probe.render_prompt(think=False),
            probe.render_answer(content=CONTENT),
            probe.render_answer(content=CONTENT, is_last=False),
            probe.render_answer(content=CONTENT, reasoning=REASONING),
        )
        header = probe.render_prompt() or ""
        for sample in filter(None, samples):
            # GLM's turns reasoning off right after the user's words, and so shares nothing.
            header = common_start(header, sample) or header
        return header

    @cached_property
    def _prompt_end(self) -> str:
        """What a prompt has after the header, such as `<think>`."""
        return (self._probe.render_prompt() or "").removeprefix(self._header)

    def _after_prompt(self, text: str, tags: ReasoningTags | None) -> str:
        """Return the start of a sample without empty reasoning, or a tag that the prompt has."""
        if tags and tags.closer in text:
            text = text.partition(tags.closer)[2]
        elif tags and tags.opener in text:
            text = text.partition(tags.opener)[2]
        else:
            text = text.removeprefix("".join(words_of(self._prompt_end)[-1:]))
        return text if text.strip() else ""

    def _before_end(self, text: str) -> str:
        """Return the end of a sample without what the model does not write."""
        for token in self._end_tokens:
            text = text.partition(token)[0]
        # Command R's puts instructions after the last turn, even if that is the assistant's.
        turn_start = "".join(words_of(self._header)[-1:])
        instructions = text.partition(turn_start)[2] if turn_start else ""
        if instructions and self._prompt_end.startswith(instructions):
            return text.removesuffix(turn_start + instructions)
        return text

    def _learn_reasoning_tags(self, content_opener: str) -> ReasoningTags | None:
        with_content = self._answer(reasoning=REASONING, content=CONTENT)
        with_call = self._answer(reasoning=REASONING, calls=[ARGUMENTS])
        sample = with_content if REASONING in with_content else with_call
        before, has_reasoning, after = sample.partition(REASONING)
        if not has_reasoning:
            return None

        to_content = after.partition(CONTENT)[0].strip()
        if sample is with_call:
            closer = "".join(filter(is_tag, words_of(after)[:1]))
        elif content_opener and to_content.endswith(content_opener):
            closer = to_content.removesuffix(content_opener) or to_content
        else:
            to_call = with_call.partition(REASONING)[2].strip()
            closer = common_start(to_content, to_call) or to_content
        # If no sample has the opener to itself, then the prompt or the header ends with it.
        closer = closer.strip()
        in_prompt = self._prompt_end.partition(closer)[0] if closer else ""
        opener = before.strip() or in_prompt.strip() or "".join(words_of(self._header)[-1:])
        return ReasoningTags(opener, closer) if opener and closer else None

    def _head_after_content(self, written: re.Pattern[str]) -> str:
        head = written.split(self._answer(content=CONTENT, calls=[ARGUMENTS]))[0]
        before, _, after = head.partition(CONTENT)
        tags = self.text_format.reasoning_tags
        is_shown_as_reasoning = tags and tags.left_open_by(self._header + before)
        return after if TOOL_NAMES[0] in after and not is_shown_as_reasoning else ""

    def _learn_arguments(
        self, one_call: str
    ) -> tuple[TaggedArguments | KeywordArguments, re.Pattern[str]] | None:
        """Return the syntax of arguments that are not JSON, and a regex for the sample's."""
        match = _PLAIN_ARGUMENTS.search(one_call)
        if not match or KEYS[1] not in match[0].partition(VALUES[0])[2]:
            return None
        # A call with no arguments shows where the head ends: `<function=NAME>`.
        to_first_key = _as_pattern(one_call[: match.start()])
        without_arguments = _as_pattern(self._answer(calls=[{}]))
        head = common_start(to_first_key + NAME, without_arguments)
        key_opener = to_first_key.removeprefix(head).lstrip()  # `<parameter=`
        after_value = match[0].partition(VALUES[0])[2].partition(KEYS[1])[0]
        to_next_key = _as_pattern(after_value).removesuffix(key_opener)  # `\n</parameter>\n`
        to_text = self._from_key_to(VALUES[0])  # `>\n`
        to_number = self._from_key_to(_NUMBER)

        arguments: TaggedArguments | KeywordArguments
        if key_opener:
            closer = to_next_key.rstrip()
            arguments = TaggedArguments(
                text_opener=key_opener + NAME + to_text,
                value_opener=key_opener + NAME + _with_type_as_label(to_number, to_text),
                closer=closer,
                separator=to_next_key.removeprefix(closer),
                has_cdata=CDATA_OPENER in self._with_value("<\n&"),
            )
        else:
            closer = to_text.removeprefix(to_number)
            arguments = KeywordArguments(
                assignment=to_number,
                separator=to_next_key.removeprefix(closer),
                quote=closer,
                has_escapes="a\\\\b" in self._with_value("a\\b"),
            )
        if not closer:
            return None
        written = key_opener + match[0] + closer.replace(NAME, KEYS[1])
        return arguments, re.compile(re.escape(written))

    def _with_value(self, value: object) -> str:
        arguments: Mapping[str, Any] = {KEYS[0]: value}
        return self._answer(calls=[arguments])

    def _from_key_to(self, value: object) -> str:
        return self._with_value(value).partition(KEYS[0])[2].partition(str(value))[0]


def _as_pattern(text: str) -> str:
    return _LABELS.sub(LABEL, _NAMES.sub(NAME, text))


def _with_type_as_label(to_number: str, to_text: str) -> str:
    """Put a slot for the word by which a number's tag differs from a string's, if there is one."""
    shared = common_start(to_number, to_text)
    return shared + re.sub(r"^\w+", LABEL, to_number.removeprefix(shared))
