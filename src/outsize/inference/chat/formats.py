"""The formats in which models write tool calls, and how a chat template reveals its model's."""

import re
from dataclasses import dataclass
from typing import Literal

from outsize.inference.chat import harmony
from outsize.inference.chat.tools import Tool
from outsize.inference.tokenizer.chat_template import ReasoningTags

ARGUMENTS_MARKER = "[ARGS]"
CALL_ID_MARKER = "[CALL_ID]"

_JINJA_CODE = re.compile(r"\{[{%].*?[%}]\}", re.DOTALL)
_STRING_LITERAL = re.compile(r"""'(\\.|[^'\\])*'|"(\\.|[^"\\])*\"""")


@dataclass(frozen=True)
class ToolCallFormat:
    """How a family of models writes a tool call: an opener, a body and a closer."""

    body: Literal["object", "list", "named", "xml", "channels"]
    """The syntax between the opener and the closer.

    - `object`: `{"name": ..., "arguments": ...}`
    - `list`: a JSON list of such objects
    - `named`: `name[ARGS]{...}`
    - `xml`: `<function=name><parameter=key>...`
    - `channels`: gpt-oss's messages, which `harmony` describes
    """
    opener: str = ""
    """The marker that starts a call. Without one, a call is the whole answer."""
    closer: str = ""
    arguments_key: str = "arguments"
    inner_markers: tuple[str, ...] = ()
    """The markers that occur inside the body."""
    short_ids: bool = False
    """Whether the template takes only call ids of nine letters and digits."""


HERMES = ToolCallFormat("object", opener="<tool_call>", closer="</tool_call>")
QWEN_XML = ToolCallFormat("xml", opener="<tool_call>", closer="</tool_call>")
MISTRAL_LIST = ToolCallFormat("list", opener="[TOOL_CALLS]", short_ids=True)
MISTRAL_NAMED = ToolCallFormat(
    "named", opener="[TOOL_CALLS]", inner_markers=(ARGUMENTS_MARKER, CALL_ID_MARKER), short_ids=True
)
LLAMA = ToolCallFormat("object", arguments_key="parameters")
HARMONY = ToolCallFormat("channels")

# A template has the first format whose strings all occur in it.
_SIGNATURES = (
    (HARMONY, (harmony.CHANNEL, harmony.MESSAGE)),
    (QWEN_XML, ("<tool_call>", "<function=", "<parameter=")),
    (HERMES, ("<tool_call>", '"arguments"')),
    (MISTRAL_NAMED, ("[TOOL_CALLS]", ARGUMENTS_MARKER)),
    (MISTRAL_LIST, ("[TOOL_CALLS]",)),
    (LLAMA, ("<|start_header_id|>", '"parameters"')),
)


def template_takes_tools(template: str) -> bool:
    """Return whether a chat template's code reads the variable `tools`.

    Its prose and its string literals may use the word too, and do not count.
    """
    code = " ".join(_JINJA_CODE.findall(template))
    code_without_strings = _STRING_LITERAL.sub("", code)
    return re.search(r"\btools\b", code_without_strings) is not None


def detect_call_format(template: str) -> ToolCallFormat | None:
    """Return the format of the tool calls in a chat template, or None if it is an unknown one.

    A model whose template takes no tools is asked for the Hermes format, by `tool_prompt`.
    """
    if not template_takes_tools(template):
        return HERMES
    unescaped = template.replace('\\"', '"')
    for call_format, signature in _SIGNATURES:
        if all(text in unescaped for text in signature):
            return call_format
    return None


@dataclass(frozen=True, kw_only=True)
class OutputFormat:
    """What one answer may hold: reasoning first, and then content and tool calls."""

    reasoning_tags: ReasoningTags | None = None
    starts_in_reasoning: bool = False
    """Whether the prompt ends with the tag that opens the reasoning."""
    call_format: ToolCallFormat = HERMES
    tools: tuple[Tool, ...] = ()
    """The tools that the answer may call."""
    is_json: bool = False
    """Whether the content follows a schema, so that a marker inside it is only data."""

    @property
    def markers(self) -> list[str]:
        """The strings that the parser looks for, and that decoding must therefore keep."""
        call_format = self.call_format
        if call_format is HARMONY:
            return list(harmony.MARKERS)
        markers = list(self.reasoning_tags or ())
        if self.tools:
            markers += [call_format.opener, call_format.closer, *call_format.inner_markers]
        return [marker for marker in markers if marker]
