"""The formats in which models write reasoning, content and tool calls.

`format_learner` finds a model's from its chat template. The strings here are `patterns`.
"""

import re
from dataclasses import dataclass
from functools import cached_property

from outsize.inference.chat import harmony
from outsize.inference.chat.patterns import LABEL, NAME, endings_of, is_tag, words_of
from outsize.inference.chat.tools import Tool
from outsize.inference.tokenizer.chat_template import ReasoningTags

_JSON_HEAD = re.compile(
    rf'(?s)\s*(.*?)\s*\[?\s*\{{\s*"name":\s*"{NAME}",\s*"(?:arguments|parameters)":\s*'
)
_CALL_ID = re.compile(rf"\[[A-Z_]+\]{LABEL}")


@dataclass(frozen=True, kw_only=True)
class TaggedArguments:
    """Arguments that each stand between tags, such as `<parameter=city>Oslo</parameter>`.

    A string has no quotes, and any other value is JSON. `NAME` is the parameter's name.
    """

    text_opener: str
    value_opener: str
    """It differs from `text_opener` if the tag states the type of its value."""
    closer: str
    separator: str
    """The whitespace between one argument and the next."""
    has_cdata: bool
    """Whether text that would upset XML is wrapped in `<![CDATA[...]]>`."""

    @property
    def nesting_prefix(self) -> str:
        """Return the marker before each tag, if lists and objects are made of tags too."""
        prefix, closes_by_name, _ = self.closer.partition(f"</{NAME}>")
        return prefix.strip() if closes_by_name else ""


@dataclass(frozen=True, kw_only=True)
class KeywordArguments:
    """Arguments as in a program's source, such as `city='Oslo', days=2`."""

    assignment: str
    separator: str
    quote: str
    has_escapes: bool
    """Whether a backslash in a string starts an escape."""


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """The text around the arguments of a model's tool calls. `NAME` is the tool's name."""

    head: str
    """All that comes before the first call's arguments, if the answer has no content."""
    head_after_content: str
    between: str | None
    """All from one call's arguments to the next one's, or None if a turn has only one call."""
    tail: str
    """All from the last call's arguments to the token that ends the answer."""
    arguments: TaggedArguments | KeywordArguments | None = None
    """None stands for a JSON object."""

    @cached_property
    def json_opener(self) -> str | None:
        """Return the text before the calls if they are `{"name": ..., "arguments": ...}`."""
        match = _JSON_HEAD.fullmatch(self.head)
        return match[1] if match else None

    @cached_property
    def first_heads(self) -> list[str]:
        """Return the ways to start a call at the start of an answer.

        The prompt may have written the head's first words, and models often leave them out.
        """
        return list(dict.fromkeys([*self.later_heads, *endings_of(self.head)]))

    @cached_property
    def later_heads(self) -> list[str]:
        """Return the ways to start a call in the middle of text, where it takes a marker."""
        whole_heads = (self.head_after_content, self.head, _CALL_ID.sub("", self.head))
        endings = [ending for head in whole_heads for ending in endings_of(head)]
        heads = [each for each in endings if each.startswith("<") or is_tag(words_of(each)[0])]
        if words_of(self.head_after_content)[0] not in ("{", "[", NAME):
            heads.insert(0, self.head_after_content.lstrip())
        return list(dict.fromkeys(heads))

    @property
    def patterns(self) -> list[str]:
        """Return all the fixed text of the format."""
        patterns = [self.head, self.head_after_content, self.between or "", self.tail]
        if isinstance(self.arguments, TaggedArguments):
            patterns += [self.arguments.text_opener, self.arguments.closer]
        elif self.arguments:
            patterns.append(self.arguments.quote)
        return patterns


_HERMES_HEAD = f'<tool_call>\n{{"name": "{NAME}", "arguments": '
_HERMES_TAIL = "}\n</tool_call>"

HERMES = ToolCallFormat(
    head=_HERMES_HEAD,
    head_after_content=_HERMES_HEAD,
    between=f"{_HERMES_TAIL}\n{_HERMES_HEAD}",
    tail=_HERMES_TAIL,
)
"""The format that a model is asked for if its template shows none."""


@dataclass(frozen=True, kw_only=True)
class OutputFormat:
    """What one answer may hold: reasoning first, and then content and tool calls."""

    is_harmony: bool = False
    """Whether the answer is in gpt-oss's messages, which take the place of the tags and formats."""
    reasoning_tags: ReasoningTags | None = None
    content_opener: str = ""
    preamble_opener: str = ""
    """What starts the content if calls follow it."""
    content_closer: str = ""
    call_format: ToolCallFormat = HERMES

    starts_in_reasoning: bool = False
    """Whether the prompt ends with the tag that opens the reasoning."""
    tools: tuple[Tool, ...] = ()
    """The tools that the answer may call."""
    is_json: bool = False
    """Whether the content follows a schema, so that a marker inside it is only data."""

    @property
    def patterns(self) -> list[str]:
        """Return the text that the parser looks for, and whose tokens decoding must keep."""
        if self.is_harmony:
            return list(harmony.MARKERS)
        around_content = [self.content_opener, self.preamble_opener, self.content_closer]
        patterns = [*(self.reasoning_tags or ()), *around_content]
        return patterns + self.call_format.patterns if self.tools else patterns
