"""Fits a conversation to what one chat template can show, so that none of it is lost.

Templates differ in the roles that they take and in the order that they allow, and some drop in
silence what they do not expect.
"""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from outsize.errors import FieldError
from outsize.inference.chat import tool_prompt
from outsize.inference.chat.formats import ToolCallFormat
from outsize.inference.chat.messages import Message, join_messages
from outsize.inference.chat.template_probe import TemplateProbe

STANDARD_ROLES = ("system", "user", "assistant", "tool")

_SHORT_ID_CHARACTERS = 9
_MAX_QUOTED_CHARACTERS = 40


class TemplateAdapter:
    """Rewrites the messages that `read_messages` returns for one template."""

    def __init__(self, probe: TemplateProbe) -> None:
        self._probe = probe
        self._shows = probe.shows_roles

    @cached_property
    def takes_text(self) -> bool:
        """Whether a user's message may be plain text. If not, the template has its own form."""
        return self._shows("user")

    def adapt(self, messages: Sequence[Message], *, writes_calls: bool) -> list[Message]:
        """Return the messages to hand to the template.

        Unless the template `writes_calls`, they and their results go in the messages' content.
        """
        self._require_known_roles(messages)
        adapted = list(messages)
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            adapted = self._adapt_calls(adapted, writes_calls)
        adapted = self._place_system_messages(adapted)
        if not self._shows_repeated_roles:
            adapted = _join_repeated_roles(adapted)
        has_results = any(message["role"] == "tool" for message in adapted)
        if has_results and not self._probe.takes_user_after_result:
            adapted = _join_user_to_results(adapted)
        return [
            self._probe.fit_answer(message) if message["role"] == "assistant" else message
            for message in adapted
        ]

    def describe_tools(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]],
        call_format: ToolCallFormat,
    ) -> list[Message]:
        """Return the messages with the tools described in the first system message."""
        first, *rest = _join_leading_system_messages(messages)
        description = {"role": "system", "content": tool_prompt.describe(tools, call_format)}
        if first["role"] == "system":
            return [join_messages(first, description), *rest]
        return [description, first, *rest]

    def _adapt_calls(self, messages: list[Message], writes_calls: bool) -> list[Message]:
        probe = self._probe
        if not writes_calls:
            return tool_prompt.inline_results(list(map(tool_prompt.inline_calls, messages)))
        messages = [part for message in messages for part in self._keep_content(message)]
        if probe.needs_short_ids:
            messages = [_with_short_ids(message) for message in messages]
        if not probe.shows_parallel_calls:
            messages = _with_one_call_a_turn(messages)
        return messages if probe.shows_results else tool_prompt.inline_results(messages)

    def _keep_content(self, message: Message) -> list[Message]:
        """Move the text of a turn with calls to where it shows, if the template would drop it."""
        if "tool_calls" not in message or not message["content"]:
            return [message]
        if self._probe.shows_content_with_calls["reasoning_content" in message]:
            return [message]
        calls = message | {"content": ""}
        if self._probe.shows_reasoning_with_calls:
            thought = {"role": "assistant", "content": "", "reasoning_content": message["content"]}
            return [join_messages(calls, thought)]
        return [{key: value for key, value in message.items() if key != "tool_calls"}, calls]

    def _require_known_roles(self, messages: Sequence[Message]) -> None:
        for role in {message["role"] for message in messages}.difference(STANDARD_ROLES):
            if not self._shows(role, "user") and not self._shows("user", "assistant", role):
                raise FieldError(
                    "messages",
                    f"the chat template has no role {role[:_MAX_QUOTED_CHARACTERS]!r}. "
                    f"Use one of {', '.join(STANDARD_ROLES)}.",
                )

    def _place_system_messages(self, messages: Sequence[Message]) -> list[Message]:
        """Join the leading system messages, and have the user say any that would not be shown."""
        placed = _join_leading_system_messages(messages)
        result: list[Message] = []
        previous_was_moved = False
        shows_first = self._shows_first_system[placed[-1]["role"] == "user"]
        for index, message in enumerate(placed):
            is_shown = self._shows_later_system if index else shows_first
            is_moved = message["role"] == "system" and not is_shown
            if is_moved:
                message = {"role": "user", "content": message["content"]}
            follows_user = bool(result) and result[-1]["role"] == message["role"] == "user"
            if follows_user and (is_moved or previous_was_moved):
                result[-1] = join_messages(result[-1], message)
            else:
                result.append(message)
            previous_was_moved = is_moved
        return result

    @cached_property
    def _shows_first_system(self) -> dict[bool, bool]:
        """By whether the user speaks last. Mistral Nemo's shows it only with those last words."""
        return {
            True: self._shows("system", "user"),
            False: self._shows("system", "user", "assistant"),
        }

    @cached_property
    def _shows_later_system(self) -> bool:
        return self._shows("system", "user", "assistant", "system", "user", "system")

    @cached_property
    def _shows_repeated_roles(self) -> bool:
        return self._shows("user", "user", "assistant", "assistant", "user")


def _join_leading_system_messages(messages: Sequence[Message]) -> list[Message]:
    first, *rest = messages
    num_joined = 0
    for message in rest:
        if not first["role"] == message["role"] == "system":
            break
        first = join_messages(first, message)
        num_joined += 1
    return [first, *rest[num_joined:]]


def _join_repeated_roles(messages: Sequence[Message]) -> list[Message]:
    """Make the user's and the assistant's turns alternate."""
    joined: list[Message] = []
    for message in messages:
        role = message["role"]
        if joined and joined[-1]["role"] == role and role in ("user", "assistant"):
            joined[-1] = join_messages(joined[-1], message)
        else:
            joined.append(message)
    return joined


def _join_user_to_results(messages: Sequence[Message]) -> list[Message]:
    """Add to a tool's result whatever the user says right after it."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1]["role"] == "tool" and message["role"] == "user":
            joined[-1] = join_messages(joined[-1], message)
        else:
            joined.append(message)
    return joined


def _with_one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Give each further call of a turn a turn of its own, just before its result."""
    result: list[Message] = []
    waiting: dict[str, Message] = {}
    for message in messages:
        if message["role"] != "tool":
            result += waiting.values()
            waiting.clear()
        elif message["tool_call_id"] in waiting:
            result.append(waiting.pop(message["tool_call_id"]))
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": calls[:1]}
            for call in calls[1:]:
                waiting[call["id"]] = {"role": "assistant", "content": "", "tool_calls": [call]}
        result.append(message)
    return [*result, *waiting.values()]


def _with_short_ids(message: Message) -> Message:
    shortened = dict(message)
    if "tool_call_id" in message:
        shortened["tool_call_id"] = _short_id(message["tool_call_id"])
    if calls := message.get("tool_calls"):
        shortened["tool_calls"] = [call | {"id": _short_id(call["id"])} for call in calls]
    return shortened


def _short_id(call_id: str) -> str:
    """Return an id that Mistral's templates take. It is a hash, so a call and its result match."""
    if len(call_id) == _SHORT_ID_CHARACTERS and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:_SHORT_ID_CHARACTERS]
