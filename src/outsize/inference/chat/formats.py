"""The ways that models write tool calls, told apart by their chat templates."""

import re
from dataclasses import dataclass
from typing import Literal

from outsize.inference.chat import harmony
from outsize.inference.chat.tools import Tool
from outsize.inference.tokenizer.chat_template import ThoughtTags


@dataclass(frozen=True)
class ToolCallFormat:
    body: Literal["object", "list", "named", "xml", "channels"]
    """`{"name": ..., "arguments": ...}`, a list of those, `name[ARGS]{...}`, `<function=name>`, or gpt-oss's."""
    opener: str = ""
    """Without one, a call is the whole answer."""
    closer: str = ""
    arguments_key: str = "arguments"
    inner_markers: tuple[str, ...] = ()
    short_ids: bool = False
    """The template takes only ids of nine letters and digits."""


ARGUMENTS_MARKER, ID_MARKER = "[ARGS]", "[CALL_ID]"

HERMES = ToolCallFormat("object", "<tool_call>", "</tool_call>")
QWEN_XML = ToolCallFormat("xml", "<tool_call>", "</tool_call>")
MISTRAL_LIST = ToolCallFormat("list", "[TOOL_CALLS]", short_ids=True)
MISTRAL_NAMED = ToolCallFormat(
    "named", "[TOOL_CALLS]", inner_markers=(ARGUMENTS_MARKER, ID_MARKER), short_ids=True
)
LLAMA = ToolCallFormat("object", arguments_key="parameters")
HARMONY = ToolCallFormat("channels")


def takes_tools(template: str) -> bool:
    """Whether its code reads them. Its prose may use the word too."""
    code = " ".join(re.findall(r"\{[{%].*?[%}]\}", template, re.DOTALL))
    return bool(re.search(r"\btools\b", re.sub(r"""'(\\.|[^'\\])*'|"(\\.|[^"\\])*\"""", "", code)))


def call_format(template: str) -> ToolCallFormat | None:
    """None if it is one that we cannot read."""
    if not takes_tools(template):
        return HERMES
    template = template.replace('\\"', '"')
    signs = (
        (HARMONY, (harmony.CHANNEL, harmony.MESSAGE)),
        (QWEN_XML, ("<tool_call>", "<function=", "<parameter=")),
        (HERMES, ("<tool_call>", '"arguments"')),
        (MISTRAL_NAMED, ("[TOOL_CALLS]", ARGUMENTS_MARKER)),
        (MISTRAL_LIST, ("[TOOL_CALLS]",)),
        (LLAMA, ("<|start_header_id|>", '"parameters"')),
    )
    return next((found for found, texts in signs if all(text in template for text in texts)), None)


@dataclass(frozen=True, kw_only=True)
class OutputFormat:
    """What one answer may hold: reasoning first, then text and calls."""

    thought: ThoughtTags | None = None
    starts_in_thought: bool = False
    calls: ToolCallFormat = HERMES
    tools: tuple[Tool, ...] = ()
    is_json: bool = False
    """Its text has a schema, and so a marker inside it is only data."""

    @property
    def markers(self) -> list[str]:
        if self.calls is HARMONY:
            return [harmony.START, harmony.CHANNEL, harmony.CONSTRAIN, harmony.MESSAGE, harmony.END]
        of_calls = (
            (self.calls.opener, self.calls.closer, *self.calls.inner_markers) if self.tools else ()
        )
        return [marker for marker in (*(self.thought or ()), *of_calls) if marker]
