"""A model's chat template: messages to the text of a prompt."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from outsize.errors import InputError, first_line

_SWITCHES_OFF = (("enable_thinking", False), ("thinking", False))
_HARMONY_HEADER = "<|start|>assistant"  # gpt-oss has no switch, and is given an empty thought


class ThoughtTags(NamedTuple):
    opener: str
    closer: str

    def left_open_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opener)


_THOUGHT_TAGS = (
    ThoughtTags("<think>", "</think>"),
    ThoughtTags("[THINK]", "[/THINK]"),
    ThoughtTags("<seed:think>", "</seed:think>"),
)


class ChatTemplate:
    """`backend` is transformers' tokenizer, or None."""

    def __init__(self, model_name: str, backend: Any) -> None:
        self.model_name, self._backend = model_name, backend

    @property
    def exists(self) -> bool:
        return self._backend is not None and bool(self._backend.chat_template)

    def require(self) -> None:
        if not self.exists:
            raise InputError(
                f"{self.model_name} has no chat template, so it cannot take messages. Give it plain text."
            )

    def source(self, *, with_tools: bool = False) -> str:
        """Some models keep a second template for tools."""
        found = self._backend.chat_template if self.exists else ""
        if isinstance(found, Mapping):
            found = found.get("tool_use" if with_tools and "tool_use" in found else "default", "")
        return str(found)

    def thought_tags(self) -> ThoughtTags | None:
        """What the model writes around its reasoning, if it has any."""
        source, added = self.source(), self._backend.get_added_vocab() if self.exists else {}
        known = (
            tags for tags in _THOUGHT_TAGS if any(tag in source or tag in added for tag in tags)
        )
        return next(known, None)

    def reserved_options(self) -> set[str]:
        """Names that would steer transformers, and not the template."""
        return {
            "self",
            "messages",
            "conversations",
            *inspect.signature(self._backend.apply_chat_template).parameters,
        }

    def render(
        self,
        messages: Sequence[Any],
        *,
        to_answer: bool = True,
        tools: Any = None,
        think: bool = True,
        options: Mapping[str, Any] | None = None,
    ) -> str:
        if not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise InputError(
                'Each message must be a dictionary such as {"role": "user", "content": "Hello"}.'
            )
        self.require()
        variables = {**(options or {}), **dict(() if think else _SWITCHES_OFF)}
        render = self._backend.apply_chat_template
        try:
            text = render(
                list(messages),
                tools=tools,
                tokenize=False,
                add_generation_prompt=to_answer,
                **variables,
            )
        except Exception as error:  # a template is a program, run in Jinja's sandbox
            problem = first_line(error)
            raise InputError(
                f"The chat template of {self.model_name} refused the messages: {problem}"
            ) from None
        if not think and (tags := self.thought_tags()) and tags.left_open_by(text):
            return f"{text}\n{tags.closer}\n\n"
        if not think and text.endswith(_HARMONY_HEADER):
            return f"{text}<|channel|>analysis<|message|><|end|>{_HARMONY_HEADER}"
        return str(text)
