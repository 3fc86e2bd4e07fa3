"""What a request asks of a turn, beside its messages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ChatSettings:
    tools: Sequence[Mapping[str, Any]] = ()
    """As OpenAI's API has them."""
    tool_choice: str = "auto"
    """`auto`, `none` or `required`."""
    forced_tool: str | None = None
    parallel_tool_calls: bool = True
    schema: Mapping[str, Any] | None = None
    """Of the answer's JSON."""
    think: bool = True
    template_options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def must_call(self) -> bool:
        return self.tool_choice == "required" or self.forced_tool is not None
