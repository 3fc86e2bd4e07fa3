"""Renders short sample conversations, to find what a chat template takes and what it shows.

Templates are too varied for their source to be read. Each part of a sample has a text that no
template has, so it can be found again in the result.
"""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from outsize.inference.chat.messages import Message
from outsize.inference.tokenizer.chat_template import REASONING_ON, ChatTemplate

QUESTION = "ProbeQuestion"
REASONING = "ProbeReasoning"
CONTENT = "ProbeContent"
TOOL_NAMES = ("probe_one", "probe_two")
CALL_IDS = ("probeid01", "probeid02")
KEYS = ("probekeya", "probekeyb")
VALUES = ("ProbeValueA", "ProbeValueB")
ARGUMENTS = dict(zip(KEYS, VALUES, strict=True))

_RESULT = "ProbeResult"
_USER = {"role": "user", "content": QUESTION}
_THANKS = {"role": "user", "content": "Thanks."}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "tool_plan")
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A value."} for key in KEYS},
    "required": [],
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS},
    }
    for name in TOOL_NAMES
]


class TemplateProbe:
    """The traits of one template. Each is found when it is first asked for."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def shows_roles(self, *roles: str) -> bool:
        """Return whether the template shows a message of each of these roles, in their order."""
        messages = [
            (self._answer_defaults if role == "assistant" else {})
            | {"role": role, "content": f"Probe{index}"}
            for index, role in enumerate(roles)
        ]
        text = self._template.try_render(messages) or ""
        positions = [text.find(message["content"]) for message in messages]
        return min(positions) >= 0 and positions == sorted(positions)

    def render_prompt(self, *, think: bool = True, **options: Any) -> str | None:
        """Return what follows the user's words in a prompt, or None if the template refuses."""
        return self._after_question([], add_generation_prompt=True, think=think, **options)

    def render_answer(
        self,
        *,
        reasoning: str = "",
        content: str = "",
        calls: Sequence[Mapping[str, Any]] = (),
        is_last: bool = True,
    ) -> str:
        """Return what follows the user's words, or "" if the template refuses this answer.

        `calls` has the arguments of each call.
        """
        answer = _make_answer(content, calls)
        if reasoning:
            answer["reasoning_content"] = reasoning
        later = [] if is_last else [_THANKS]
        return self._after_question([self.fit_answer(answer), *later]) or ""

    def fit_answer(self, message: Message) -> Message:
        """Return an assistant's message with its reasoning and its calls as the template reads."""
        fitted = self._answer_defaults | message
        if "reasoning_content" in message:
            fitted[self._reasoning_key] = message["reasoning_content"]
        if "tool_calls" in message and self._takes_arguments_as_text:
            return _with_arguments_as_text(fitted)
        return fitted

    @cached_property
    def shows_tools(self) -> bool:
        """Whether the template describes the tools that it is given."""
        return TOOL_NAMES[0] in (self._template.try_render([_USER], tools=_TOOLS) or "")

    @cached_property
    def shows_calls(self) -> bool:
        """Whether the template writes out the assistant's tool calls."""
        return VALUES[0] in self.render_answer(calls=[ARGUMENTS])

    @cached_property
    def shows_parallel_calls(self) -> bool:
        """Whether the template writes out two calls of one turn."""
        return self.render_answer(calls=[ARGUMENTS] * 2).count(VALUES[0]) >= 2

    @cached_property
    def shows_reasoning_with_calls(self) -> bool:
        """Whether the template writes out the reasoning of a turn that has calls."""
        return REASONING in self.render_answer(reasoning=REASONING, calls=[ARGUMENTS])

    @cached_property
    def shows_content_with_calls(self) -> dict[bool, bool]:
        """Whether the template writes out both, by whether the turn has reasoning too."""
        shown = {}
        for reasoning in ("", REASONING):
            text = self.render_answer(reasoning=reasoning, content=CONTENT, calls=[ARGUMENTS])
            shown[bool(reasoning)] = CONTENT in text and VALUES[0] in text
        return shown

    @cached_property
    def takes_user_after_result(self) -> bool:
        """Whether the user may speak before the assistant has answered a tool's result."""
        return not self.shows_results or self._render_result(CALL_IDS[0], _THANKS) is not None

    @cached_property
    def shows_results(self) -> bool:
        """Whether the template shows a message of the role `tool`."""
        return _RESULT in (self._render_result(CALL_IDS[0]) or "")

    @cached_property
    def needs_short_ids(self) -> bool:
        """Whether the template takes only call ids of nine letters and digits, as Mistral's do."""
        return self.shows_results and self._render_result("call_with_a_long_id") is None

    def _render_result(self, call_id: str, *later: Message) -> str | None:
        answer = _make_answer("", [ARGUMENTS])
        answer["tool_calls"][0]["id"] = call_id
        result = {"role": "tool", "content": _RESULT, "tool_call_id": call_id}
        result["name"] = TOOL_NAMES[0]
        return self._after_question([self.fit_answer(answer), result, *later])

    @cached_property
    def _answer_defaults(self) -> Message:
        """The keys without which the template refuses an assistant's message."""
        is_refused = self._after_question([_make_answer(CONTENT)]) is None
        return {"reasoning_content": ""} if is_refused else {}

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Whether the template fails on a mapping, or would print it as Python does."""
        answer = self._answer_defaults | _make_answer("", [ARGUMENTS])
        as_text = self._after_question([_with_arguments_as_text(answer)]) or ""
        if json.dumps(ARGUMENTS) not in as_text:
            return False
        as_mapping = self._after_question([answer])
        return as_mapping is None or repr(ARGUMENTS) in as_mapping

    @cached_property
    def _reasoning_key(self) -> str:
        """The name by which the template knows a message's reasoning."""
        answers = (_make_answer(CONTENT), _make_answer("", [ARGUMENTS]))
        for key in _REASONING_KEYS:
            for answer in answers:
                if REASONING in (self._after_question([answer | {key: REASONING}]) or ""):
                    return key
        return _REASONING_KEYS[0]

    def _after_question(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = False,
        think: bool = True,
        **options: Any,
    ) -> str | None:
        text = self._template.try_render(
            [_USER, *messages],
            add_generation_prompt=add_generation_prompt,
            tools=_TOOLS if self.shows_tools else None,
            think=think,
            options=REASONING_ON | options,
        )
        return text.rpartition(QUESTION)[2] if text and QUESTION in text else None


def _make_answer(content: str, calls: Sequence[Mapping[str, Any]] = ()) -> Message:
    answer: Message = {"role": "assistant", "content": content}
    if calls:
        answer["tool_calls"] = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for call_id, name, arguments in zip(CALL_IDS, TOOL_NAMES, calls, strict=False)
        ]
    return answer


def _with_arguments_as_text(message: Message) -> Message:
    calls = []
    for call in message["tool_calls"]:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return message | {"tool_calls": calls}
