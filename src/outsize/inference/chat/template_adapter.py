"""Fits a conversation to what one chat template can show, so that none of it is lost.

Templates differ in the roles that they take and in the order that they allow, and some drop in
silence what they do not expect. Their source is too varied to read, so each trait is found by
rendering a short sample conversation.
"""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from outsize.errors import FieldError
from outsize.inference.chat.formats import detect_call_format, template_takes_tools
from outsize.inference.chat.messages import Message, join_messages
from outsize.inference.chat.tool_prompt import inline_tools
from outsize.inference.tokenizer.chat_template import ChatTemplate

STANDARD_ROLES = ("system", "user", "assistant", "tool")

_SHORT_ID_CHARACTERS = 9
_MAX_QUOTED_CHARACTERS = 40


class TemplateAdapter:
    """Rewrites the messages that `read_messages` returns for one template."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        source = template.source(with_tools=True)
        self._takes_tools = template_takes_tools(source)
        self.call_format = detect_call_format(source)

    @cached_property
    def takes_text(self) -> bool:
        """Whether a user's message may be plain text. If not, the template has its own form."""
        return self._shows("user")

    def adapt(
        self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]
    ) -> tuple[list[Message], Sequence[Mapping[str, Any]]]:
        """Return the messages and the tools to hand to the template."""
        self._require_known_roles(messages)
        adapted = self._place_system_messages(messages)
        if not self._takes_tools:
            adapted = self._place_system_messages(inline_tools(adapted, tools))
            tools = ()
        elif self.call_format and self.call_format.short_ids:
            adapted = [_with_short_ids(message) for message in adapted]
        if not self._shows_repeated_roles:
            adapted = _join_repeated_roles(adapted)
        return [_with_reasoning_aliases(message) for message in adapted], tools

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
        for index, message in enumerate(placed):
            is_moved = message["role"] == "system" and not self._shows_system(is_first=index == 0)
            if is_moved:
                message = {"role": "user", "content": message["content"]}
            follows_user = bool(result) and result[-1]["role"] == message["role"] == "user"
            if follows_user and (is_moved or previous_was_moved):
                result[-1] = join_messages(result[-1], message)
            else:
                result.append(message)
            previous_was_moved = is_moved
        return result

    def _shows_system(self, *, is_first: bool) -> bool:
        return self._shows_first_system if is_first else self._shows_later_system

    @cached_property
    def _shows_first_system(self) -> bool:
        return self._shows("system", "user")

    @cached_property
    def _shows_later_system(self) -> bool:
        return self._shows("system", "user", "assistant", "system", "user", "system")

    @cached_property
    def _shows_repeated_roles(self) -> bool:
        return self._shows("user", "user", "assistant", "assistant", "user")

    def _shows(self, *roles: str) -> bool:
        """Return whether the template shows a message of each of these roles, in their order."""
        messages = [{"role": role, "content": f"Probe{i}"} for i, role in enumerate(roles)]
        text = self._template.try_render(messages) or ""
        positions = [text.find(message["content"]) for message in messages]
        return min(positions) >= 0 and positions == sorted(positions)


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


def _with_reasoning_aliases(message: Message) -> Message:
    """Add the other name by which templates know reasoning."""
    if "reasoning_content" not in message:
        return message
    if message["content"]:
        return message
    return message | {"thinking": message["reasoning_content"]}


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
