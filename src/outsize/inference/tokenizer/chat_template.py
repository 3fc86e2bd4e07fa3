"""Renders messages to the text of a prompt, with a model's Jinja chat template."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from outsize.errors import InputError, first_line
from outsize.utils.text_files import open_text, read_pieces

_MAX_FILE_CHARACTERS = 2 << 20
_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")

REASONING_ON = {"enable_thinking": True, "thinking": True}
"""The variables by which templates turn reasoning on."""
_REASONING_OFF = dict.fromkeys(REASONING_ON, False)
# gpt-oss's template has no such variable, so the model is given an empty message of reasoning.
_HARMONY_HEADER = "<|start|>assistant"
_HARMONY_EMPTY_REASONING = "<|channel|>analysis<|message|><|end|>"


class ReasoningTags(NamedTuple):
    """The markers that a model writes around its reasoning."""

    opener: str
    closer: str

    def left_open_by(self, prompt: str) -> bool:
        """Return whether `prompt` ends with the opener, so that the answer starts as reasoning."""
        return prompt.rstrip().endswith(self.opener)

    def just_closed_by(self, prompt: str) -> bool:
        """Return whether `prompt` ends with the closer, so that the answer has no reasoning."""
        return prompt.rstrip().endswith(self.closer)


_KNOWN_REASONING_TAGS = (
    ReasoningTags("<think>", "</think>"),
    ReasoningTags("[THINK]", "[/THINK]"),
    ReasoningTags("<seed:think>", "</seed:think>"),
)


class ChatTemplate:
    """A model's chat template, which may be absent.

    `backend` is the model's transformers tokenizer, or None if it has no tokenizer files.
    """

    def __init__(self, model_name: str, backend: Any) -> None:
        self.model_name = model_name
        self._backend = backend

    @property
    def exists(self) -> bool:
        """Whether the model has a chat template."""
        return self._backend is not None and bool(self._backend.chat_template)

    def require(self) -> None:
        """Raise `InputError` if the model has no chat template."""
        if not self.exists:
            raise InputError(
                f"{self.model_name} has no chat template, so it cannot take messages. "
                "Give it plain text."
            )

    def source(self, *, with_tools: bool = False) -> str:
        """Return the template's Jinja source, or "" if there is none.

        Some models keep a second template for requests with tools, which `with_tools` prefers.
        """
        if not self.exists:
            return ""
        templates = self._backend.chat_template
        if not isinstance(templates, Mapping):
            return str(templates)
        if with_tools and "tool_use" in templates:
            return str(templates["tool_use"])
        return str(templates.get("default", ""))

    def reasoning_tags(self) -> ReasoningTags | None:
        """Return the reasoning tags that the template or the added tokens mention, if any."""
        if not self.exists:
            return None
        source = self.source()
        added_tokens = self._backend.get_added_vocab()
        for tags in _KNOWN_REASONING_TAGS:
            if any(tag in source or tag in added_tokens for tag in tags):
                return tags
        return None

    def reserved_options(self) -> set[str]:
        """Return the names that `options` must not use, since they would steer transformers."""
        parameters = inspect.signature(self._backend.apply_chat_template).parameters
        return {"self", "messages", "conversations", *parameters}

    def render(
        self,
        messages: Sequence[Any],
        *,
        add_generation_prompt: bool = True,
        tools: Any = None,
        think: bool = True,
        options: Mapping[str, Any] | None = None,
    ) -> str:
        """Return the text of a conversation, with its special tokens written out.

        `options` are extra variables for the template. Without `think`, the text is written so that
        the model answers with no reasoning.
        """
        if not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise InputError(
                'Each message must be a dictionary such as {"role": "user", "content": "Hello"}.'
            )
        self.require()
        variables = dict(options or {})
        if not think:
            variables |= _REASONING_OFF
        try:
            text = self._backend.apply_chat_template(
                list(messages),
                tools=self._no_tools if tools is None else tools,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **variables,
            )
        except Exception as error:  # A template is a program, run in Jinja's sandbox.
            raise InputError(
                f"The chat template of {self.model_name} refused the messages: {first_line(error)}"
            ) from None
        return str(text) if think else self._close_reasoning(text)

    def try_render(self, messages: Sequence[Any], **keywords: Any) -> str | None:
        """Do as `render`, but return None if the template refuses the messages."""
        try:
            return self.render(messages, **keywords)
        except InputError:
            return None

    def generation_blocks(
        self, messages: Sequence[Any], tools: Any, options: Mapping[str, Any] | None
    ) -> list[range]:
        """Return the characters that each `{% generation %}` block writes in a conversation."""
        source = self.source(with_tools=bool(tools))
        if not _GENERATION_TAG.search(source):
            return []
        rendered: Any = render_jinja_template(
            [list(messages)],
            tools=tools,
            chat_template=source,
            return_assistant_tokens_mask=True,
            **(self._backend.special_tokens_map | dict(options or {})),
        )
        _texts, [spans] = rendered
        return [range(start, stop) for start, stop in spans]

    @cached_property
    def _no_tools(self) -> list[Any] | None:
        """What stands for no tools. A template that was written for tools may fail on None."""
        try:
            self._backend.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
        except TypeError:
            return []
        except Exception:  # It may take only messages of a form of its own.
            pass
        return None

    def _close_reasoning(self, text: str) -> str:
        """Add empty reasoning to the text of a template that cannot turn reasoning off."""
        tags = self.reasoning_tags()
        if tags and tags.left_open_by(text):
            return f"{text}\n{tags.closer}\n\n"
        if text.endswith(_HARMONY_HEADER):
            return f"{text}{_HARMONY_EMPTY_REASONING}{_HARMONY_HEADER}"
        return text


def read_template_file(path: Path) -> str:
    """Return the template in a Jinja file, or in a JSON file such as a tokenizer_config.json."""
    text = ""
    with open_text(path) as file:
        for piece in read_pieces(file, str(path)):
            text += piece
            if len(text) > _MAX_FILE_CHARACTERS:
                raise InputError(f"{path} is too large to be a chat template.")
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        document = {"chat_template": text}
    source = document.get("chat_template") if isinstance(document, dict) else None
    if not isinstance(source, str) or "messages" not in source:
        raise InputError(
            f"{path} is not a chat template. --chat-template takes a Jinja file "
            'that reads `messages`, or JSON that has one as its "chat_template".'
        )
    return source
