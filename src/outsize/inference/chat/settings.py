"""The settings of a chat request, apart from its messages and its sampling parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ChatSettings:
    """The tools, the output schema and the template options of one chat request."""

    tools: Sequence[Mapping[str, Any]] = ()
    """Tool definitions as OpenAI's API has them, not yet checked."""
    tool_choice: str = "auto"
    """One of `auto`, `none` and `required`."""
    forced_tool: str | None = None
    """The name of the one tool that the answer must call."""
    parallel_tool_calls: bool = True
    """Whether one answer may make several calls."""
    schema: Mapping[str, Any] | None = None
    """The JSON schema that the answer's content must follow."""
    think: bool = True
    """Whether the model may reason before it answers."""
    template_options: Mapping[str, Any] = field(default_factory=dict)
    """Extra variables for the chat template: the request's `chat_template_kwargs`."""

    @property
    def must_call(self) -> bool:
        """Whether the answer has to call a tool."""
        return self.tool_choice == "required" or self.forced_tool is not None
